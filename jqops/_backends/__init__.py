"""The ways to compute an operator, a folder each. Importing one registers its rules."""

from . import native, xla  # isort: skip (the first that suits a platform is the default)
from . import pallas

__all__ = ["native", "pallas", "xla"]
