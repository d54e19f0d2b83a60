"""The ready curves: their formulas, and the search that finds their starting values."""
