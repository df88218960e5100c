"""The command line and the Ray Serve application, which assemble a cluster from the other packages."""
