"""The error that all invalid input raises."""


class InputError(ValueError):
    """A file, name or value from the user is invalid. The message names the cause, and the CLI exits with status 2."""
