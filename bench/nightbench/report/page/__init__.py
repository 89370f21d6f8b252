"""The HTML report: one file that holds its data, its styles and its script."""
