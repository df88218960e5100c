"""Soak tests: hours of mixed load, checked for lost requests, corruption, leaks and drift."""
