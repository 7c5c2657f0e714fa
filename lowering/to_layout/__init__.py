"""From `stage` to `layout`: each element gets a thread and a register."""
