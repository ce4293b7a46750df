"""Merge an adapter, and write what each server needs."""
