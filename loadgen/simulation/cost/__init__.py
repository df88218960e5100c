"""What a step and a KV transfer cost, worked out from a model's shape and a device's figures."""
