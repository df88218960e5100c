"""The settings of a cluster, declared once for flags, files and help."""
