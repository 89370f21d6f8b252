"""Other tools' files: results that we read, and dashboard formats that we write."""
