"""Gaussian processes: kernels, likelihoods, hyperparameter optimization and prediction."""
