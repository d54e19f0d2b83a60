"""Projections on the indicators of absorbed effects, and the fits that use them, in NumPy."""
