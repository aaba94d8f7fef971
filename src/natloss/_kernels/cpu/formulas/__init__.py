"""The mathematics. Each formula is written once, for every type and every layout of rows."""
