"""Fills: of a view, of lists, of regions, tails and blocks, and the plans that repeat them."""
