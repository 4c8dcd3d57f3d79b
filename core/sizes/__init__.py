"""Symbolic sizes: which are dynamic, their algebra, and fake tensors that have them."""
