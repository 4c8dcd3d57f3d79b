"""The graph, and the metadata of the tensors and numbers in it."""
