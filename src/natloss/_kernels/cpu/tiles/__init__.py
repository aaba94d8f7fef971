"""Ways to walk a few rows at once. Formulas say what to sum; a tile knows how.

Whatever belongs to a row (its maximum, its loss) is a vector with one lane for each row of the
tile, so the logarithm that ends a row costs a fraction of an instruction.
"""
