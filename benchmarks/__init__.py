"""``python -m benchmarks.run`` measures, and ``python -m benchmarks.report`` writes the docs' tables and chart."""
