"""Every op, declared once. Importing this package fills `DECLARATIONS`."""

from cutile.grammar.declare import DECLARATIONS
from cutile.grammar.dialects import hopper, pointwise, regions, stage, tiles

__all__ = ["DECLARATIONS", "hopper", "pointwise", "regions", "stage", "tiles"]
