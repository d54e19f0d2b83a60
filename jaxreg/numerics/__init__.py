"""Arithmetic and linear algebra that are independent of any statistical model."""
