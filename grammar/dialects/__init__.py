"""Every op, declared once. Importing this package fills `DECLARATIONS`."""

from cutile.grammar.declare import DECLARATIONS
from cutile.grammar.dialects import pointwise, regions, tiles

__all__ = ["DECLARATIONS", "pointwise", "regions", "tiles"]
