"""Places requests on workers, collects their tokens, and retries them after a failure."""
