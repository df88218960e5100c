"""Sends Baton's log lines to a replica's log."""

import logging


def log_with_serve(package: str) -> None:
    """Sends a package's lines, from INFO up, wherever Serve sends this replica's own."""
    logger = logging.getLogger(package)
    logger.handlers = list(logging.getLogger("ray.serve").handlers)
    logger.setLevel(logging.INFO)
