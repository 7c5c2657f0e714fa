"""The `stage` and `hopper` levels. Each warp is a coroutine with a vector clock; importing this registers their ops."""

from cutile.simulator.device import copies, launch, parts, products, rings, signals, tiles

__all__ = ["copies", "launch", "parts", "products", "rings", "signals", "tiles"]
