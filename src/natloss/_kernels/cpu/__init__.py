"""The Numba back end. `backend.run` is its whole interface."""
