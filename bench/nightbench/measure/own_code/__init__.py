"""Each side of a comparison runs its own code, and that is checked. docs/compare.md has the rules."""
