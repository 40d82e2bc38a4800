"""From a request's bytes to records and options. The content decides the format, whatever its declared type."""

import asyncio
import io
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from lozenge.model.errors import InputError, TooLargeError
from lozenge.model.proteins import Record
from lozenge.server.formats.fasta import fasta_records
from lozenge.server.formats.text import TextInput
from lozenge.server.http.admission import USE_A_JOB
from lozenge.server.http.errors import TooSlow, describe_invalid
from lozenge.server.http.exchange import TRANSFER_STEP_BYTES, Exchange
from lozenge.server.http.schemas import NamedSequence, Sequences
from lozenge.server.settings import Limits
from lozenge.server.sizes import size_text

Model = TypeVar("Model", bound=BaseModel)

MAX_JSON_DEPTH = 200  # where pydantic's parser stops
MAX_FIELDS = 32
MAX_FIELD_BYTES = 2**20


class Upload:
    """The bytes of a request's body or, of a multipart form, those of its file. Other parts are options."""

    def __init__(self, request: Request, max_bytes: int, remedy: str = USE_A_JOB) -> None:
        self._request, self._max_bytes, self._remedy = request, max_bytes, remedy
        self.fields: list[tuple[str, Any]] = list(request.query_params.multi_items())

    async def chunks(self) -> AsyncIterator[bytes]:
        kind, parameters = parse_options_header(self._request.headers.get("content-type", "").lower())
        if kind != b"multipart/form-data" or b"boundary" not in parameters:
            async for chunk in self._raw_chunks():
                yield chunk
            return
        try:
            form = _Form(parse_options_header(self._request.headers["content-type"])[1].get(b"boundary", b""))
            async for chunk in self._raw_chunks():
                yield form.feed(chunk)
        except FormParserError:
            raise InputError(
                "the multipart body is malformed; send the file with `curl -F file=@FILE`"
            ) from None
        self.fields += form.finish()

    async def _raw_chunks(self) -> AsyncIterator[bytes]:
        declared = self._request.headers.get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        seconds = Exchange.of(self._request).services.limits.transfer_timeout_seconds
        stream, received, now = self._request.stream(), 0, asyncio.get_running_loop().time
        deadline = now() + seconds
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    chunk = await anext(stream, None)
            except TimeoutError:
                raise TooSlow(
                    f"less than 64 KiB of the body arrived in {seconds:g} s; send it again"
                ) from None
            if chunk is None:
                return
            before, received = received, received + len(chunk)
            self._check_size(received)
            yield chunk
            if received // TRANSFER_STEP_BYTES > before // TRANSFER_STEP_BYTES:
                deadline = now() + seconds

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise TooLargeError(f"the body is over the limit of {size_text(self._max_bytes)}; {self._remedy}")


class _Form:
    def __init__(self, boundary: bytes) -> None:
        self._header, self._disposition = bytearray(), b""
        self._file, self._files, self._ended = bytearray(), 0, False
        self._fields: list[tuple[str, bytearray]] = []
        self._target = self._file
        callbacks: Any = {
            "on_header_value": lambda data, start, end: self._header.extend(data[start:end]),
            "on_header_end": self._end_header,
            "on_headers_finished": self._begin_data,
            "on_part_data": lambda data, start, end: self._target.extend(data[start:end]),
            "on_end": lambda: setattr(self, "_ended", True),
        }
        self._parser = MultipartParser(boundary, callbacks)

    def _end_header(self) -> None:
        if self._header.lower().startswith(b"form-data"):
            self._disposition = bytes(self._header)
        self._header.clear()

    def _begin_data(self) -> None:
        parameters, self._disposition = parse_options_header(self._disposition)[1], b""
        name = parameters.get(b"name", b"file").decode(errors="replace")
        if b"filename" in parameters or name in ("file", "fasta"):
            self._files, self._target = self._files + 1, self._file
        else:
            self._target = bytearray()
            self._fields.append((name, self._target))
        if self._files > 1 or len(self._fields) > MAX_FIELDS:
            raise InputError(
                "the form has more than one file, or too many fields; send one file in each request"
            )

    def feed(self, chunk: bytes) -> bytes:
        self._parser.write(chunk)
        if any(len(value) > MAX_FIELD_BYTES for _, value in self._fields):
            raise TooLargeError("a form field is too long for an option; send sequences in the field `file`")
        data = bytes(self._file)
        self._file.clear()
        return data

    def finish(self) -> list[tuple[str, str]]:
        if not self._ended or not self._files:
            raise InputError("the form has no whole file; send one with `curl -F file=@FILE`")
        return [(name, value.decode(errors="replace")) for name, value in self._fields]


async def read_body(request: Request) -> "Body":
    exchange = Exchange.of(request)
    limits = exchange.services.limits
    upload, data = Upload(request, limits.max_body_bytes), io.BytesIO()
    async for chunk in upload.chunks():
        exchange.allowance.hold_bytes(data.write(chunk))
    exchange.end_stage("read")
    return Body(data, upload.fields, limits, limits.max_decompressed_bytes)


def validated(model: type[Model], values: Any) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(describe_invalid(error.errors(include_input=False), model.model_fields)) from None


@dataclass
class Body:
    file: IO[bytes]
    fields: list[tuple[str, Any]]  # of the query and the form
    limits: Limits
    max_text_bytes: int

    def is_small(self) -> bool:
        """Whether parsing it takes less time than handing it to another thread."""
        size = self.file.seek(0, io.SEEK_END)
        self.file.seek(0)
        return size < 8192 and self.file.read(1) in b">{" and len(str(self.fields)) < 200

    def _text(self, limit: int) -> TextInput:
        self.file.seek(0)
        return TextInput(self.file, limit)

    def json(self) -> dict[str, Any] | None:
        """The body's object, or None if it is not JSON."""
        start = self._text(self.max_text_bytes).read(1024).lstrip()
        if start[:1] == "[" and start[1:].lstrip()[:1] in ('"', "{", "[", "]"):
            raise InputError('the body is a JSON array; wrap it as {"sequences": [...]}')
        if start[:1] != "{":
            return None
        try:
            document: dict[str, Any] = from_json(
                self._text(self.limits.max_decompressed_bytes).read(), allow_inf_nan=False
            )
        except InputError:
            raise
        except ValueError as error:
            raise InputError(
                f"the body is not valid JSON, nested at most {MAX_JSON_DEPTH} deep: {error}"
            ) from None
        if len(document) > MAX_FIELDS:
            raise InputError("the body has more fields than any route takes; see /docs")
        return document

    def options(self, model: type[Model], from_body: dict[str, Any]) -> Model:
        """Options may come in the query, the form or the JSON, but must not contradict one another."""
        given: dict[str, Any] = {}
        for name, value in [*self.fields, *from_body.items()]:
            if name not in given:
                given[name] = value
            elif name == "positions" and isinstance(value, str) and isinstance(given[name], str):
                given[name] += f",{value}"
            elif validated(model, {name: value}) != validated(model, {name: given[name]}):
                raise InputError(f"{name} is given twice with different values; give it once")
        return validated(model, given)

    def records(self, document: dict[str, Any] | None) -> Iterator[Record]:
        """Takes `sequences` out of `document`, which leaves its options."""
        if document is None:
            return self._within_header_limit(fasta_records(self._text(self.max_text_bytes)))
        found = {"sequences": document.pop("sequences")} if "sequences" in document else {}
        return self._within_header_limit(map(_record, validated(Sequences, found).sequences))

    def _within_header_limit(self, records: Iterable[Record]) -> Iterator[Record]:
        limit = self.limits.max_header_characters
        for number, record in enumerate(records, 1):
            if len(record.id) + len(record.description) > limit:
                raise TooLargeError(f"record {number} has a header of over {limit:,} characters; shorten it")
            yield record


def _record(item: str | NamedSequence) -> Record:
    return Record(item) if isinstance(item, str) else Record(item.sequence, item.id, item.description)
