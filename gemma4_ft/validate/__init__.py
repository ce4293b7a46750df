"""Checks of conversations and of whole datasets."""
