"""The real cluster logic on a virtual clock, with a cost model for the device and the wire."""
