"""Two measurements that users run by hand, at the paths that the manual has always given."""
