"""The tasks: their flags in flags.py, and for each a function that returns its document."""
