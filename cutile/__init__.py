"""A tile-kernel compiler for NVIDIA Hopper."""
