"""Deciding how many workers each pool should have."""
