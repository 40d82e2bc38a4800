"""The choices that every door offers. Importing this module costs nothing, so `--help` can list them."""

from typing import Literal, get_args

from lozenge.model.errors import InputError

Pooling = Literal["none", "mean", "max", "cls"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int16", "int8"]
LongMethod = Literal["auto", "band", "windows", "full"]
Storage = Literal["fp32", "fp16", "int8"]
KeyKind = Literal["id", "accession", "md5", "sha256", "header"]
ScoreMethod = Literal["masked", "wildtype", "pll"]

DEFAULT_MODEL = "lozenge-small"
DEFAULT_TOP_K = 5
HUB_MODELS = {
    "esm2-8m": "facebook/esm2_t6_8M_UR50D",
    "esm2-35m": "facebook/esm2_t12_35M_UR50D",
    "esm2-150m": "facebook/esm2_t30_150M_UR50D",
    "esm2-650m": "facebook/esm2_t33_650M_UR50D",
    "esm2-3b": "facebook/esm2_t36_3B_UR50D",
}

# Over twenty times the longest protein known.
MAX_RESIDUES = 1_000_000
MAX_ID_CHARACTERS = 4096


def check_choice(name: str, value: object, choices: object) -> None:
    """Refuse a `value` that is not one of the `Literal` type `choices`."""
    if value not in get_args(choices):
        raise InputError(f"{name} is {value!r}; choose one of {', '.join(get_args(choices))}")


def parse_positions(text: str) -> list[int]:
    """Read 1-based positions and ranges, such as "5,17,20-24"."""
    positions: list[int] = []
    for part in text.split(","):
        ends = [end.strip() for end in part.split("-")]
        if len(ends) > 2 or not all(end.isdecimal() and len(end) < 10 for end in ends):
            raise InputError(f"{part[:20]!r} is not a position; write positions like 5,17,20-24")
        span = range(int(ends[0]), int(ends[-1]) + 1)
        if not span:
            raise InputError(f"the range {part.strip()} runs backwards; put the lower position first")
        if len(positions) + len(span) > MAX_RESIDUES:
            raise InputError(f"more than {MAX_RESIDUES:,} positions were named; name fewer")
        positions += span
    return positions
