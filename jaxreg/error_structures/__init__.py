"""Error structures: what is known of the errors in a data set, apart from their family."""
