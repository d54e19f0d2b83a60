"""The `bootstrap` verb and its result."""
