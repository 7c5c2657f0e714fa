"""From `buffers` to `stage`: the schedule is resolved, loops are pipelined, and work is dealt to blocks and warps."""
