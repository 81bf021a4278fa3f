"""`train` and `evaluate`, which the commands of the same names wrap."""
