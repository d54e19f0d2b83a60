"""Global fits: one curve for the levels of a table, with some parameters in common."""
