"""Ways to make replicates of a data set."""
