"""Turns, thoughts, calls and tools that are written into the text of messages, which any dialect may carry."""
