"""Statistics: numbers in, numbers out. No files, clocks or devices."""
