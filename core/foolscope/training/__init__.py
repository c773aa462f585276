"""Training GAKer generators."""
