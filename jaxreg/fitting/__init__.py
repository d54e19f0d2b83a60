"""The `fit` and `fit_many` verbs and their result."""
