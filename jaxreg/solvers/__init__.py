"""Solvers, which know no model: linear least squares, and iterative searches."""
