"""A run: what an attack made, how, and what the models said about it."""
