"""Reading images, directories and labels."""
