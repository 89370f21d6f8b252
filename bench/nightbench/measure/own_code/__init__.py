"""Each side of a comparison runs its own code, and that is checked. docs/own-code.md has the rules."""
