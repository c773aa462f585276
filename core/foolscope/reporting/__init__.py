"""Text, plots, slides and exports. Nothing here runs a model or uses pyplot."""
