"""How a fitted response varies with its predictors: marginal effects, and inverse prediction."""
