"""Compiling a captured graph: cutting it into pieces, building those, and checking them before they serve."""
