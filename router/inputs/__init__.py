"""From a client's request to token ids: validation, chat templates, tokenising and schemas."""
