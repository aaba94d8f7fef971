"""The back end for CUDA and ROCm, in Triton. `backend` and `products` are its interface.

Only `kernels/` imports Triton, so that the rest can fall back to the portable back end without it.
"""
