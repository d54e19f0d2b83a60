"""Linear predictors with fixed effects that are absorbed, so that no indicator is ever stored."""
