"""Every op, declared once. Importing this package fills `DECLARATIONS`."""

from cutile.grammar.declare import DECLARATIONS
from cutile.grammar.dialects import (
    atomics,
    hopper,
    inline,
    packing,
    pointwise,
    random,
    ranking,
    regions,
    scans,
    stage,
    tiles,
)

__all__ = ["DECLARATIONS", "hopper", "inline", "packing", "pointwise", "random", "ranking", "regions", "scans"]
__all__ += ["atomics", "stage", "tiles"]
