"""Batching, devices and random streams: the model-independent execution of refits."""
