"""Tensors that are not read yet."""
