"""The per-image attacks of the audit."""
