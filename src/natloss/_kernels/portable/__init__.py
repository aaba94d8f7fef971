"""The back end for any device, in plain torch operators. `backend` and `algebra` are its interface.

No branch here depends on the data, so nothing waits on the device. A value that belongs to a row is
a column, of shape (rows, 1).
"""
