"""What is known of a model without loading it: its files, shape, cache, shards and memory."""
