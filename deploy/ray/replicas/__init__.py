"""The Ray Serve deployments. Each is a thin shell around a part that knows nothing of Ray."""
