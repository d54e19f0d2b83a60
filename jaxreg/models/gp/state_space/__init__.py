"""The exact solver for Markov kernels of one input, in time and memory linear in the rows."""
