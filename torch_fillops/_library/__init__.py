"""The one way to declare an operator, and all that the dispatcher then does for it. Start at ``declare.py``."""
