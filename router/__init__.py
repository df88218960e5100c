"""The front door: both APIs, text in and out, placement and retry."""
