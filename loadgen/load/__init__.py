"""`baton load`: sending a workload to a server, and measuring the answers."""
