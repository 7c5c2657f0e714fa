"""The passes. Each is one function from a kernel to a kernel, and may change the one that it is given."""
