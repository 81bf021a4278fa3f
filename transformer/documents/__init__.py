"""Reading text from files and streams, and writing its translation."""
