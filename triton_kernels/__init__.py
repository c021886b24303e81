"""The Triton kernels and their launchers, installed as ``torch_fillops.kernels``.

Kernels see addresses and integers, never tensors: they move bits, so one variant serves every dtype of a width.
The ``records`` modules import without Triton. Assume that every other module needs it.
"""
