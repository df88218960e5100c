"""The error of the load tools. It is not a `BatonError`, because they import none of the server's code."""


class LoadError(Exception):
    """Its message names the cause and stands alone, with no traceback."""
