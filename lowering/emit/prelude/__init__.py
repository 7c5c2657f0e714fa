"""The helpers that emitted kernels call. These files are never imported: each module gets a copy of those it uses."""
