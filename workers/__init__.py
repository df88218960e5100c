"""One worker: scheduler, engine, model, kernels and KV transfer."""
