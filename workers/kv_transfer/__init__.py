"""Moving KV from a prefill worker to a decode worker.

Rank 0 decides: `sender` and `receiver` speak over a `connection`, which `peers` keeps, and hand operations to
`order`. Every rank carries those out in `rank_transfer`, on its `staging` buffer and each `channel`.
"""
