"""Changing logits before a draw: penalties, biases and grammars."""
