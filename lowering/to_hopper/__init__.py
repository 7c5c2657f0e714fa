"""From `layout` to `hopper`: memory is allocated, and every op becomes instructions."""
