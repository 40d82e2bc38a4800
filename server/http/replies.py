"""Replies that may be large. They are serialised piece by piece, off the event loop."""

import io
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import orjson
from starlette.responses import Response, StreamingResponse

from lozenge.model.results import Embedding, Floats, Prediction, Scores
from lozenge.model.tasks import Task
from lozenge.server.formats.outputs import FORMATS, Attributes

Result = TypeVar("Result")

# orjson holds the interpreter lock throughout a call, so one call takes about a millisecond's worth.
VALUES_IN_PIECE = 32_768
PIECE_BYTES = 2**20


def dumps(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def presented(tasks: Iterable[Task[Result]], values: list[Floats]) -> Iterator[Result]:
    """Lets go of each array as its result is taken."""
    waiting = deque(values)
    values.clear()
    return (task.present(waiting.popleft()) for task in tasks)


def json_array(items: Any, step: int) -> Iterator[bytes]:
    yield b"["
    for start in range(0, len(items), step):
        yield b"," * bool(start) + dumps(items[start : start + step])[1:-1]
    yield b"]"


def json_object(fields: dict[str, Any], **large: Iterable[bytes]) -> Iterator[bytes]:
    yield dumps(fields)[:-1]
    for name, pieces in large.items():
        yield b',"%s":' % name.encode()
        yield from pieces
    yield b"}"


def json_list(items: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    yield b"["
    for number, pieces in enumerate(items):
        yield b"," * bool(number)
        yield from pieces
    yield b"]"


def result_json(result: Embedding | Prediction) -> Iterator[bytes]:
    fields = dict(vars(result))
    if isinstance(result, Prediction):
        return json_object(fields, predictions=json_array(fields.pop("predictions"), 256))
    values = fields.pop("embedding")
    return json_object(fields, embedding=json_array(values, max(VALUES_IN_PIECE // values[0].size, 1)))


def scores_json(model: str, result: Scores) -> Iterator[bytes]:
    mutants, scores = json_array(result.mutants, VALUES_IN_PIECE), json_array(result.scores, VALUES_IN_PIECE)
    return json_object({"model": model, "notes": result.notes}, mutants=mutants, scores=scores)


def file_pieces(format_name: str, results: Iterable[Embedding], attributes: Attributes) -> Iterator[bytes]:
    file = io.BytesIO()
    FORMATS[format_name].write(file, ((result.id, result) for result in results), attributes)
    file.seek(0)
    yield from iter(lambda: file.read(PIECE_BYTES), b"")


def _gathered(pieces: Iterable[bytes]) -> Iterator[bytes]:
    held = bytearray()
    for piece in pieces:
        held += piece
        if len(held) >= PIECE_BYTES:
            yield bytes(held)
            held.clear()
    yield bytes(held)


def reply(pieces: Iterable[bytes], small: bool, media_type: str = "application/json") -> Response:
    if small:
        return Response(b"".join(pieces), media_type=media_type)
    return StreamingResponse(_gathered(pieces), media_type=media_type)
