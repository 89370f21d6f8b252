"""Is it slower, since when, and because of what: `compare`, `check` and `bisect`."""
