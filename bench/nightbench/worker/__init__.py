"""Runs inside the environment under test: Python 3.9+, torch 2.2+, and no import of the host."""
