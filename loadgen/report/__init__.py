"""Showing results: in the terminal, and as a self-contained HTML page."""
