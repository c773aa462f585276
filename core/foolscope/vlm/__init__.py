"""Vision-language models and their prompts."""
