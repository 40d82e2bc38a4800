"""Files and folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4


@contextmanager
def published(path: Path) -> Iterator[Path]:
    """Yield a hidden name beside `path`. What is written there takes `path`'s place if all goes well."""
    draft = path.with_name(f".{path.name[:100]}.{uuid4().hex[:8]}.partial")
    try:
        yield draft
        replace_durably(draft, path)
    finally:
        remove(draft)


def replace_durably(draft: Path, path: Path) -> None:
    """Rename, in such an order that even a power cut leaves no half-written file under the name."""
    for file in draft.rglob("*") if draft.is_dir() else [draft]:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
    if draft.is_dir() or path.is_dir():
        remove(path)
    draft.replace(path)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
