"""Failures that a user can act on. Each message names the cause and the remedy."""


class LozengeError(Exception):
    """The base of every error that is shown without a traceback."""


class InputError(LozengeError, ValueError):
    """A sequence, file or option is wrong."""


class TooLargeError(InputError):
    """An input is past a stated limit."""


class CheckpointError(LozengeError):
    """A model cannot be found, read or run."""


class NonFiniteError(LozengeError):
    """The network overflowed on a protein."""


class OutOfMemoryError(LozengeError):
    """Even a batch of one does not fit on the device."""


def is_out_of_memory(error: BaseException) -> bool:
    # torch's allocators, CUDA, cuBLAS and oneDNN all raise RuntimeErrors, each in words of its own.
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "ALLOC_FAILED")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)
