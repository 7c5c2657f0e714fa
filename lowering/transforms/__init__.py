"""Clean-ups that keep a kernel in its phase, and may run after any pass."""
