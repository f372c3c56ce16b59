"""The base class of every error that is reported to users."""


class ClawbackError(Exception):
    """An error whose message names the cause and the fix. A program prints the message and exits with code 1."""
