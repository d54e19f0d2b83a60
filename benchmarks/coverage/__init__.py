"""Audits of the coverage of default intervals and bands."""
