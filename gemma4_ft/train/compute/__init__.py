"""Run planned passes through an unmodified Gemma 4 model."""
