"""The engine loop, its gRPC service, and the assembly of a rank's process."""
