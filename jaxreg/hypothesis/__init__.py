"""Likelihood-ratio tests, and bootstrap tests with the null imposed."""
