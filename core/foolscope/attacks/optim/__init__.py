"""Losses, optimizers and augmentations for per-image attacks."""
