"""The router's metrics and its request log."""
