"""A worker as operating-system processes: starting its ranks, and keeping it listed."""
