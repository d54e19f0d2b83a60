"""What is fitted, and how one fit and one refit are computed."""
