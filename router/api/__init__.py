"""The public APIs, one folder a protocol. Each only translates between its wire format and the service."""
