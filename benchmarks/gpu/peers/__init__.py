"""Other implementations of the tasks. Each `make_*_variants` returns the jobs to choose from."""
