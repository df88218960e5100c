"""Clients that measure a server: load, soak tests, reports and benchmarks."""
