"""Clients that measure a server: load tests, soak tests, batch jobs, reports and benchmarks."""
