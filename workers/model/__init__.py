"""The decoder, its weights, and running it on one rank."""
