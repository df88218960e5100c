"""The control plane: who is in the cluster, and how loaded they are."""
