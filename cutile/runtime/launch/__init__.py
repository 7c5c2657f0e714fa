"""Launches kernels: the path of a call, loading a binary, the size of a persistent grid, and workspaces."""
