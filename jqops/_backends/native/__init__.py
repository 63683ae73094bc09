"""Machine code for this CPU, generated from the operators' own jaxprs, and called through XLA's FFI."""

from .runs import run_structure

__all__ = ["run_structure"]
