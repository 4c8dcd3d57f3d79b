"""Tensor operations: their operands, and what they give."""
