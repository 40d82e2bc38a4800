"""Numbers of bytes, as people write and read them."""

import re

from lozenge.model.errors import InputError

_PREFIXES = ("", "K", "M", "G", "T")


def parse_size(text: str) -> int:
    """ "500", "64M" or "1.5GiB", in powers of 1,024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", text.strip().upper())
    if not match or float(match[1]) <= 0:
        raise InputError(f"{text!r} is not a size; write one like 500M or 20G")
    return int(float(match[1]) * 1024 ** _PREFIXES.index(match[2]))


def size_text(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES) - 1)
    return f"{size / 1024**power:.1f} {_PREFIXES[power]}iB" if power else f"{size} bytes"
