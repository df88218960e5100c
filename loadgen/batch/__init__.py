"""Offline jobs in OpenAI's batch file format."""
