"""Measuring attacks over images, models and defences."""
