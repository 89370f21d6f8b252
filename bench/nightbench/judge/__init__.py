"""Stored runs and their histories, judged."""
