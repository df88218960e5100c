"""Moving KV from a prefill rank to a decode rank."""
