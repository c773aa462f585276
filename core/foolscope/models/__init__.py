"""Image classifiers: the table of built-in ones, loading, and views of their insides."""
