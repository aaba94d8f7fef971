"""`make bench`: natloss beside its peers, written into docs/."""
