"""Quantised linear layers: reading each checkpoint format, and quantising a weight as it loads."""
