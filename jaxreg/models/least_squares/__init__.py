"""Estimates of linear least squares, which need no search."""
