"""The Gemma 4 text format: control tokens, the renderer and its inverse."""
