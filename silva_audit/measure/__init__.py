"""From an equilibrium to numbers. Nothing here decides whether a number is good."""

from .basics import measure_basics
from .site import Site

__all__ = ["Site", "measure_basics"]
