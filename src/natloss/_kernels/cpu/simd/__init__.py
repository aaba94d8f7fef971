"""Explicit vector code for Numba.

A kernel is a Python function that runs once, inside a Numba intrinsic, on `Value`s that record
their arithmetic as LLVM instructions. Python's `if` and `for` therefore act at compile time;
`when` and `each` act at run time.

LLVM's own vectoriser would need reassociation, which undoes error-free sums, and it falls back to
scalar code without a word. Here the order of every operation is the order written.
"""
