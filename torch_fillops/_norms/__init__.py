"""Norms with their fused steps, statistics, and the norm reshape."""
