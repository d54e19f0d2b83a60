"""A fitted curve at new points, with its bands."""
