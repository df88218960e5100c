"""`baton bench engine`: times the steps of one rank on random weights, with no scheduler or server."""
