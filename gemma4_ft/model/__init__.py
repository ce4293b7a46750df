"""A checkpoint as a network: loading, adapters, 4 bits, towers, devices and placement."""
