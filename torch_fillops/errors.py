"""The package's one exception class."""


class ArgumentError(ValueError, RuntimeError):
    """A bad argument for which torch raises ``RuntimeError``. Handlers for either base class catch it."""
