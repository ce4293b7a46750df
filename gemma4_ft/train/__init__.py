"""The trainer, and a recipe run from start to finish."""
