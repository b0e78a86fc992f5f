"""Changes to a solver that are tried, and then advised."""

from .adviser import advise

__all__ = ["advise"]
