"""The types that all floors share: runs, series, verdicts and incidents. No files, clocks or processes."""
