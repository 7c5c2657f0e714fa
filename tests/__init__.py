"""A folder here tests the part of the source that has its name. The files beside them test the product as a whole."""
