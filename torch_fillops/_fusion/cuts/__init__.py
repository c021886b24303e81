"""Tensors that are computed some rows at a time: in strips to save memory, and in bands on several ranks."""
