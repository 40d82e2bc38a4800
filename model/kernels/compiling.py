"""How kernels are compiled, and kept on disk between runs."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from numba import njit

from lozenge.model.kernels.vectors import FEATURES

# numba notices a change only in a kernel's own file, and not in those of the steps that it calls.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_EDITION = hashlib.sha256(_SOURCES + str(FEATURES).encode()).hexdigest()[:12]

step = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined_step = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """An entry point, whose `prange` runs on several threads."""
    function.__qualname__ += f"_{_EDITION}"  # which names its files in the cache
    options = {"parallel": True, "nogil": True, "error_model": "numpy"}
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:  # no folder can be written, so each start compiles
        return njit(**options)(function)
