"""Every private torch name that the package uses, each with its reason.

``tests/compat`` fails when one of them moves or changes meaning.
"""
