"""NumPy's npz: one array for each record. Ids, notes and settings are JSON in the zip's comments."""

import json
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from lozenge.model.results import Embedding, Floats
from lozenge.server.formats.keys import escaped
from lozenge.server.formats.outputs import Attributes, Target

# numpy takes the key "a.npy" for the array "a".
_UNSAFE = r"\\|\.(?=npy\Z)"


def write(target: Target, results: Iterable[tuple[str, Embedding]], attributes: Attributes) -> None:
    with zipfile.ZipFile(target, "w") as archive:
        archive.comment = json.dumps(dict(attributes)).encode()
        for key, result in results:
            member = zipfile.ZipInfo(f"{escaped(key, _UNSAFE)}.npy")
            member.comment = json.dumps({"original_id": result.original_id, "notes": result.notes}).encode()
            member.file_size = result.embedding.nbytes  # from which zipfile chooses 64-bit sizes
            with archive.open(member, "w") as file:
                np.lib.format.write_array(file, result.embedding)


def read(source: Target) -> Iterator[Floats]:
    """Each array, in order."""
    with zipfile.ZipFile(source) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:
                yield np.lib.format.read_array(file)


def count(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return len(archive.infolist())
