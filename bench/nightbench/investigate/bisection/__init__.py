"""`bisect`: the first bad nightly or commit, and then the package or default in it that is to blame."""
