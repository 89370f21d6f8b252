"""Questions that take several measurements, or several looks at the machine."""
