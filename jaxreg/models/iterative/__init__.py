"""Estimates that need a search: curves, families other than least squares, and errors in x."""
