"""Turning JSON schemas and tools into grammars."""
