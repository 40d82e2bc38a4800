"""HDF5: one root dataset for each record."""

from collections.abc import Iterable
from pathlib import Path

import h5py
import numpy as np
from h5py import h5a, h5d, h5p, h5s, h5t

from lozenge.model.results import Embedding
from lozenge.server.formats.keys import escaped
from lozenge.server.formats.outputs import Attributes, Target

_METADATA_CACHE_BYTES = 4 * 2**20


def write(target: Target, results: Iterable[tuple[str, Embedding]], attributes: Attributes) -> None:
    if isinstance(target, Path):
        # Through a Python file, a full disk is an OSError; HDF5's own driver can crash as it closes.
        with target.open("w+b") as file:
            return write(file, results, attributes)
    # The 1.8 layout keeps names in an on-disk heap, so memory does not grow with their number.
    with h5py.File(target, "w", libver="v108", track_order=True) as file:
        _bound_cache(file)
        file.attrs.update(attributes)
        _write_datasets(file, results)
    return None


def _bound_cache(file: h5py.File) -> None:
    cache = file.id.get_mdc_config()
    cache.max_size = _METADATA_CACHE_BYTES
    file.id.set_mdc_config(cache)


def _write_datasets(file: h5py.File, results: Iterable[tuple[str, Embedding]]) -> None:
    # h5py's low-level calls, which take a third of the time of `create_dataset` and `attrs`.
    text = h5py.string_dtype()
    stored_text, python_text, scalar = (
        h5t.py_create(text, logical=True),
        h5t.py_create(text),
        h5s.create(h5s.SCALAR),
    )
    timeless, unicode_name = h5p.create(h5p.DATASET_CREATE), h5p.create(h5p.LINK_CREATE)
    timeless.set_obj_track_times(False)
    unicode_name.set_char_encoding(h5t.CSET_UTF8)
    for key, result in results:
        values = result.embedding
        name, space = escaped(key).encode(), h5s.create_simple(values.shape)
        dataset = h5d.create(
            file.id, name, h5t.py_create(values.dtype), space, dcpl=timeless, lcpl=unicode_name
        )
        dataset.write(h5s.ALL, h5s.ALL, values)
        labels = {b"original_id": result.original_id, b"description": result.description}
        if result.notes:
            labels[b"notes"] = "; ".join(result.notes)
        for label, value in labels.items():
            h5a.create(dataset, label, stored_text, scalar).write(np.array(value, text), mtype=python_text)


def count(path: Path) -> int:
    with h5py.File(path, locking=False) as file:
        return len(file)
