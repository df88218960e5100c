"""The KV cache: the pool of pages, and the tensors that hold them."""
