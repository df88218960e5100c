"""Placing requests on workers, and seeing each through to its last token."""
