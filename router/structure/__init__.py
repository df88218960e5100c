"""Structured answers: the grammar that workers hold an answer to, and the check that it is safe to send."""
