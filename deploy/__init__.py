"""Putting it together: the command line and the Ray Serve application."""
