"""Compiling a captured graph: cutting it into pieces, building their code, and checking it before use."""
