"""Norms with their epilogues, statistics, the fused steps of optimized models, and the norm reshape."""
