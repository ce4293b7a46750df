"""Gemma 4 training data and LoRA training."""
