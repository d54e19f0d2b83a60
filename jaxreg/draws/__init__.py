"""Summaries of draws, wherever they came from."""
