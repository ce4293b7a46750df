"""Batched decoding, chat, and the client of a server."""
