"""Evidence in, causes out. Nothing here reads a file or a clock."""
