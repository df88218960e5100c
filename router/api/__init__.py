"""The two public APIs. Each only translates between its wire format and `router.service`."""
