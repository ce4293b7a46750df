"""LoRA training on prefix trees."""
