"""Text processing. Nothing in this package imports torch."""
