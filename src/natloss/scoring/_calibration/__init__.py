"""`calibrate`: chooses and fits a map for some predictions, and applies it to others."""
