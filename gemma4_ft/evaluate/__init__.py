"""Score models on held-out steps."""
