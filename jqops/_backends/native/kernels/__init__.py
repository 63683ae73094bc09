"""The loops that are written as LLVM vector code."""
