"""The Numba back end. `backend` and `algebra` are its interface."""
