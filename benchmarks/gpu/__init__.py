"""Benchmarks of jaxreg on a GPU, against its CPU path and other libraries on the same GPU."""
