"""Failures that a user can act on. Each message names the cause and the remedy."""


class LozengeError(Exception):
    """The base of every error that is shown without a traceback."""


class InputError(LozengeError, ValueError):
    """A sequence, file or option is wrong."""


class CheckpointError(LozengeError):
    """A model cannot be found, read or run."""


class NonFiniteError(LozengeError):
    """The network overflowed on a protein."""
