"""What each task does: read its flags, call the parts, print."""
