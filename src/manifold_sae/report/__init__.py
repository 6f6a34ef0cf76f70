"""Figures and tables of saved results. This package neither trains nor scores."""

from lazy_loader import attach_stub

# Lazy imports, so that printing a table does not load the plotting libraries.
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
