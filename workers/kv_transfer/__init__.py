"""Moving KV from a prefill worker to a decode worker.

Rank 0 decides: its `sides`, `sender` and `receiver`, speak over a `connection`, which `peers` keeps, and hand
operations to `order`. Every rank carries those out in `rank_transfer`, on each `channel`.
"""
