"""Methods compared over their runs, from saved reports. Imports no torch."""

from .comparison import Comparison, compare

__all__ = ["Comparison", "compare"]
