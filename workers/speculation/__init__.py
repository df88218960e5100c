"""Speculative decoding: proposers, the draft budget, and verification, which alone needs torch."""
