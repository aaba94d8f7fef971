"""Works out which column is what, from a table's first rows. Where in doubt, it refuses."""
