"""Verdicts on what a case computes, from the fingerprints of its outputs."""
