"""Starts Ray, and runs the router, the workers and the control plane as Serve replicas."""
