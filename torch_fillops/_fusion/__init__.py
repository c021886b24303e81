"""``optimize`` and ``explain``, on deferred operators. ``docs/fusion.md`` describes the design."""
