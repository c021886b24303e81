"""Pads and their gradient, and ragged batches."""
