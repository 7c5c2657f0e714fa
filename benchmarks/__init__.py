"""Benchmarks: `pytest benchmarks`, `python -m benchmarks.sweep` and `python -m benchmarks.pack`."""
