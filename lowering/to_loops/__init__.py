"""From `tile` to `loops`: regions become index arithmetic, and tiles take shapes that the hardware can share out."""
