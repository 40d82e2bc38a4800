"""The folder that fair-esm's `esm-extract` writes: one .pt file for each record."""

import io
import os
from collections.abc import Iterable
from itertools import count as numbers
from pathlib import Path

import torch

from lozenge.model.results import Embedding
from lozenge.server.formats.keys import escaped
from lozenge.server.formats.outputs import Attributes

_FIELDS = {
    "none": "representations",
    "mean": "mean_representations",
    "max": "max_representations",
    "cls": "bos_representations",
}
_UNSAFE = r"[\x00-\x1f]|^\." + (r'|[\\<>:"|?*]' if os.name == "nt" else "")
_NAME_BYTES = 240  # most file systems allow 255


def write(folder: Path, results: Iterable[tuple[str, Embedding]], attributes: Attributes) -> None:
    folder.mkdir()
    for key, result in results:
        stem = escaped(key, _UNSAFE).encode()[:_NAME_BYTES].decode(errors="ignore")
        # Distinct keys can still meet: once shortened, or where the file system ignores case.
        paths = (folder / (f"{stem}#{use}.pt" if use > 1 else f"{stem}.pt") for use in numbers(1))
        record = {
            "label": f"{result.original_id or result.id} {result.description}".rstrip(),
            _FIELDS[str(attributes["pooling"])]: {attributes["layer"]: torch.from_numpy(result.embedding)},
        }
        # torch's own file writer reports a full disk as a RuntimeError that names no cause.
        torch.save(record, buffer := io.BytesIO())
        next(path for path in paths if not path.exists()).write_bytes(buffer.getbuffer())


def count(folder: Path) -> int:
    with os.scandir(folder) as entries:
        return sum(1 for _ in entries)
