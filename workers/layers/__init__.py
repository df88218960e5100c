"""The layers that models are made of. Each loads its own rank's slice of the checkpoint."""
