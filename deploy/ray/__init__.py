"""Starting Ray, and running Baton's parts as Serve replicas."""
