"""What a run becomes at a destination. A new format is a file here, and a line in destination.py."""
