"""The output formats. Each is a module with `write` and `count`, imported only when it is used."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Any, Literal

from lozenge.model.errors import InputError
from lozenge.model.options import KeyKind

Target = Path | IO[bytes]
Attributes = Mapping[str, str | int]
Dtype = Literal["float32", "float16"]


@dataclass(frozen=True)
class Format:
    module: str
    suffixes: tuple[str, ...]
    record_bytes: int  # what a record takes beside its values and its header, or a little more
    row_bytes: int = 0  # for text: what one position takes
    media_type: str = "application/octet-stream"
    key: KeyKind = "id"
    writer: str = "write"
    is_own_member: Callable[[Path], bool] | None = (
        None  # for a folder: whether a file in it is of this format
    )

    def write(self, target: Target, results: Iterable[tuple[str, Any]], attributes: Attributes) -> None:
        """Write (key, result) pairs as they arrive."""
        getattr(import_module(f"{__package__}.{self.module}"), self.writer)(target, results, attributes)

    def count(self, path: Path) -> int:
        """How many records a finished file holds, found by reading it."""
        return import_module(f"{__package__}.{self.module}").count(path)


def _is_parquet_part(path: Path) -> bool:
    return path.match(f"part-{'[0-9]' * 6}.parquet")


def _is_pt_record(path: Path) -> bool:
    """Model checkpoints end in .pt too. A record's field names are in the pickle at its start."""
    if path.suffix != ".pt" or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2**17)
    return b"label" in start[:512] and b"representations" in start


FORMATS = {
    "h5": Format("hdf5", (".h5", ".hdf5", ".hdf"), 600, media_type="application/x-hdf5"),
    "npz": Format("npz", (".npz",), 400),
    "parquet": Format("parquet", (".parquet", ".pq"), 50, media_type="application/vnd.apache.parquet"),
    "parquet-dataset": Format("parquet", (), 50, writer="write_dataset", is_own_member=_is_parquet_part),
    "pt": Format("fair_esm", (), 4096, key="header", is_own_member=_is_pt_record),
    "jsonl": Format("json_lines", (".jsonl",), 100, row_bytes=1100, media_type="application/jsonl"),
    "csv": Format("score_table", (".csv",), 50, row_bytes=1000, media_type="text/csv"),
}


def embedding_format(path: Path) -> str:
    for name in ("h5", "npz", "parquet"):
        if path.suffix.lower() in FORMATS[name].suffixes:
            return name
    raise InputError(f"cannot tell the format of {path}; end it in .h5, .npz or .parquet, or give --format")


def check_suffix(path: Path | None, format_name: str) -> None:
    """Refuse a name that promises another format than the one that will be written."""
    promises = {".gz", ".tsv", ".xls", ".xlsx"}.union(*(each.suffixes for each in FORMATS.values()))
    own = FORMATS[format_name].suffixes
    if path and path.suffix.lower() in promises.difference(own):
        raise InputError(f"this command cannot write {path.suffix}; end the output's name in {own[0]}")
