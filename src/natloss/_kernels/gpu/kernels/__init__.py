"""The Triton kernels: `single`, `pair` and `binary`, `counting` for passes without scores, and
`unlisted` for the logits beside a `TopK`.

A program holds a tile of rows and columns. A value that belongs to a row has the shape (rows, 1).
An `if` on the config, or on whether an argument is None, acts at compile time. Triton 3.6
cannot ask that of a tuple that itself holds a None, such as `ScoreArray`: ask the config instead.
"""
