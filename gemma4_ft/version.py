"""The version. It stands here, and not in the package's metadata, so that a checkout runs without being installed."""

VERSION = "0.2.0"
