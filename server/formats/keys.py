"""The name that a record has in an output file."""

import hashlib
import re

from lozenge.model.options import KeyKind
from lozenge.model.proteins import Protein

_ACCESSION = re.compile(r"(?:gi\|\d+\|)?(?:sp|tr|ref|gb|emb|dbj)\|([^|]+)|UniRef\d+_(.+)")


def key_for(protein: Protein, kind: KeyKind) -> str:
    """Not yet distinct, and not yet escaped."""
    if kind == "accession" and (match := _ACCESSION.match(protein.original_id)):
        return match[1] or match[2]
    if kind == "md5":  # as bio_embeddings does it
        return hashlib.md5(protein.sequence.encode(), usedforsecurity=False).hexdigest()
    if kind == "sha256":  # as biotrainer does it
        return hashlib.sha256(f"{protein.sequence}_{protein.length}".encode()).hexdigest()
    if kind == "header":  # as fair-esm does it
        return f"{protein.id} {protein.description[:1000]}".rstrip()
    return protein.id


def escaped(key: str, unsafe: str = "") -> str:
    """Percent-escape `%`, `/`, a name of dots alone, and whatever the pattern `unsafe` matches."""
    pattern = r"[%/]|^\.{1,2}\Z" + (f"|{unsafe}" if unsafe else "")
    return re.sub(pattern, lambda match: "".join(f"%{ord(each):02X}" for each in match[0]), key)
