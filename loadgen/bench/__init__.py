"""Every benchmark. Unlike the rest of loadgen, these may import the server's own code."""
