"""The worst-case accuracy of one model."""
