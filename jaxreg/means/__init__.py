"""Mean functions: how parameters and x give each row's predictor."""
