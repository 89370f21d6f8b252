"""The one chain: a request, its plan, prepared sides, and their cases measured under one lock."""
