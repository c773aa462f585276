"""View models: for each panel, a frozen dataclass of what it shows, and the function that builds it from a session."""
