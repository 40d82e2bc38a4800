"""Parquet: one row for each record, as one file or as a folder of them."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from lozenge.model.packing import fill_batches
from lozenge.model.results import Embedding
from lozenge.server.formats.outputs import Attributes, Target

ROW_GROUP_BYTES = 32 * 2**20
ROW_GROUPS_IN_PART = 32
_ROW_OVERHEAD_BYTES = 1000  # of a result while it waits for its row group


def _row_groups(results: Iterable[tuple[str, Embedding]], attributes: Attributes) -> Iterator[pa.Table]:
    for group in fill_batches(
        results, ROW_GROUP_BYTES, lambda entry: entry[1].embedding.nbytes + _ROW_OVERHEAD_BYTES
    ):
        keys, rows = zip(*group, strict=True)
        values = pa.array(np.concatenate([row.embedding.ravel() for row in rows]))
        embeddings = pa.FixedSizeListArray.from_arrays(values, rows[0].embedding.shape[-1])
        if rows[0].embedding.ndim == 2:
            embeddings = pa.ListArray.from_arrays(np.cumsum([0, *(row.length for row in rows)]), embeddings)
        columns = {
            "id": keys,
            "original_id": [row.original_id for row in rows],
            "description": [row.description for row in rows],
            "length": [row.length for row in rows],
            "notes": ["; ".join(row.notes) for row in rows],
            "embedding": embeddings,
        }
        yield pa.table(columns, metadata={name: str(value) for name, value in attributes.items()})


def _write_file(target: Target, first: pa.Table, rest: Iterable[pa.Table]) -> None:
    # Embeddings neither compress nor repeat, so trying only costs time.
    options = {"compression": "none", "use_dictionary": False, "write_statistics": ["id", "length"]}
    with parquet.ParquetWriter(target, first.schema, **options) as writer:
        for table in chain([first], rest):
            writer.write_table(table)


def write(target: Target, results: Iterable[tuple[str, Embedding]], attributes: Attributes) -> None:
    groups = _row_groups(results, attributes)
    _write_file(target, next(groups), groups)


def write_dataset(folder: Path, results: Iterable[tuple[str, Embedding]], attributes: Attributes) -> None:
    folder.mkdir()
    groups = _row_groups(results, attributes)
    for number, first in enumerate(groups):
        _write_file(folder / f"part-{number:06}.parquet", first, islice(groups, ROW_GROUPS_IN_PART - 1))


def count(path: Path) -> int:
    return sum(parquet.read_metadata(file).num_rows for file in (path.iterdir() if path.is_dir() else [path]))
