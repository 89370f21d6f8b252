"""The HTML report: one file that holds its data, its styles and its script.

The browser builds the page from one block of JSON, so no template can forget an escape.
"""
