"""The steps of the chain in pipeline.py: each announces itself, and calls the part that does the work."""
