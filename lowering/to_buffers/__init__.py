"""From `loops` to `buffers`: products go to their units, and their operands to shared memory."""
