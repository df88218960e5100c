"""The load generator's own failure: it knows nothing of the server's code."""


class LoadError(Exception):
    """Its message names the cause and stands alone, with no traceback."""
