"""Tensor subclasses with a `__torch_dispatch__`, which are traced as the plain tensors that they hold."""
