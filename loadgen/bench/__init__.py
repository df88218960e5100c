"""Benchmarks that run the engine or its peers."""
