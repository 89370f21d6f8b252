"""Sends runs out. A destination is a store (where) and a format (what)."""
