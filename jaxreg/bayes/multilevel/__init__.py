"""Correlated random intercepts and slopes, for any model whose rows can take group effects."""
