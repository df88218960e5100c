"""The cluster that `baton serve` runs in the foreground."""
