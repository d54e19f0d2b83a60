"""Validation of user input, and its conversion to float64 arrays."""
