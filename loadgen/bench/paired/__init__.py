"""Benchmarks whose result is a ratio between sides that take turns on the same cores."""
