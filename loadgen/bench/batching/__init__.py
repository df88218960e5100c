"""`baton bench batching`: the padded baselines against continuous batching and disaggregation."""
