"""Text in and out: prompts to token ids, and token ids to a stream of text."""
