"""The routes that answer at once: embed, predict, score, and OpenAI's embeddings."""

import asyncio
import base64
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from lozenge.model.errors import InputError, TooLargeError
from lozenge.model.operations import Embed, ModelIdentity, Operation, joined_scores
from lozenge.model.proteins import Intake, Protein, Record
from lozenge.model.results import Floats
from lozenge.model.tasks import Task
from lozenge.server.batcher import Work
from lozenge.server.formats.outputs import FORMATS
from lozenge.server.http import replies, schemas
from lozenge.server.http.admission import USE_A_JOB
from lozenge.server.http.bodies import Body, read_body, validated
from lozenge.server.http.errors import NotFound
from lozenge.server.http.exchange import Exchange
from lozenge.server.http.openapi import MASKED_UBIQUITIN, UBIQUITIN, request_body

Parsed = TypeVar("Parsed")

# Results up to these sizes are serialised on the event loop, since handing them to a thread would take longer.
_SMALL_JSON_BYTES, _SMALL_EMBEDDING_BYTES = 2**16, 2**20


@dataclass
class Order:
    """A request that has been read and checked."""

    tasks: list[Task[Any]]
    serialise: Callable[[Iterator[Any]], Iterable[bytes]]
    file_format: str | None = None
    small_bytes: int = _SMALL_JSON_BYTES


def _proteins(body: Body, records: Iterable[Record]) -> list[Protein]:
    limit = body.limits.max_records
    proteins = list(islice(Intake().proteins(records), limit + 1))
    if len(proteins) > limit:
        raise TooLargeError(f"the request has over {limit:,} records; {USE_A_JOB}")
    return proteins


def _affordable(body: Body, tasks: Iterable[Task[Any]]) -> list[Task[Any]]:
    """Stops at the first task past the limit: admission will refuse them, and the rest need not be made."""
    taken, tokens = [], 0
    for task in tasks:
        taken.append(task)
        if (tokens := tokens + task.tokens) > body.limits.max_request_tokens:
            break
    return taken


def _tasks(
    body: Body, records: Iterable[Record], operation: Operation, model: ModelIdentity
) -> list[Task[Any]]:
    return _affordable(body, (operation.task(protein, model.config) for protein in _proteins(body, records)))


def _results_json(model: ModelIdentity) -> Callable[[Iterator[Any]], Iterable[bytes]]:
    return lambda results: replies.json_object(
        {"model": model.name}, results=replies.json_list(map(replies.result_json, results))
    )


def _embed_order(body: Body, model: ModelIdentity) -> Order:
    document = body.json()
    records, options = body.records(document), body.options(schemas.EmbedOptions, document or {})
    operation = options.operation().checked(model.config)
    tasks = _tasks(body, records, operation, model)
    if options.format == "json":
        return Order(tasks, _results_json(model), small_bytes=_SMALL_EMBEDDING_BYTES)
    serialise = partial(replies.file_pieces, options.format, attributes=operation.attributes(model))
    quick = options.format == "npz" and len(tasks) == 1
    return Order(tasks, serialise, options.format, _SMALL_EMBEDDING_BYTES if quick else 0)


def _predict_order(body: Body, model: ModelIdentity) -> Order:
    document = body.json()
    records, options = body.records(document), body.options(schemas.PredictOptions, document or {})
    return Order(
        _tasks(body, records, options.operation().checked(model.config), model), _results_json(model)
    )


def _score_order(body: Body, model: ModelIdentity) -> Order:
    document = body.json()
    if document is not None and "sequences" not in document:
        document["sequences"] = [validated(schemas.WildType, document).sequence]
        del document["sequence"]
    mutants = validated(schemas.Mutants, {"mutants": (document or {}).pop("mutants", None)}).mutants
    records, options = body.records(document), body.options(schemas.ScoreOptions, document or {})
    operation, proteins = options.operation(), _proteins(body, records)
    if len(proteins) > 1 and (mutants is not None or operation.method != "pll"):
        raise InputError(
            "substitutions are scored for one sequence; scan several with POST /v1/jobs?task=score"
        )
    scanned = 0 if operation.method == "pll" else 20 * proteins[0].length
    if (scanned if mutants is None else len(mutants)) > body.limits.max_mutants:
        raise TooLargeError(f"the request has over {body.limits.max_mutants:,} mutants; {USE_A_JOB}")
    if mutants is None:
        tasks = _affordable(body, (operation.task(protein, model.config) for protein in proteins))
    else:
        tasks = _affordable(body, operation.mutant_tasks(proteins[0], model.config, mutants))

    def serialise(results: Iterator[Any]) -> Iterator[bytes]:
        yield from replies.scores_json(model.name, joined_scores("", results))

    return Order(tasks, serialise)


def _openai_order(body: Body, model: ModelIdentity) -> Order:
    document = body.json()
    if document is None or body.fields:
        raise InputError('send JSON like {"model": "...", "input": ["MKT..."]}, and no query')
    if document.pop("dimensions", None) is not None:
        raise InputError(
            f"dimensions is not supported: {model.name}'s embeddings have {model.config.hidden_size}"
        )
    given = document.get("input")
    if isinstance(given, list) and not all(isinstance(item, str) for item in given):
        raise InputError("token arrays are not supported; give each input as a string of residues")
    options = validated(schemas.OpenAIRequest, document)
    if options.model != model.name:
        raise NotFound(f"this server has the model {model.name!r}, and not {options.model[:80]!r}")
    if not options.input:
        raise InputError("input is empty; give at least one protein sequence")
    records = map(Record, [options.input] if isinstance(options.input, str) else options.input)
    tasks = _tasks(body, records, Embed("mean").checked(model.config), model)
    residues = sum(task.plan.length for task in tasks)

    def item(index: int, values: Floats) -> list[bytes]:
        packed = options.encoding_format == "base64"
        embedding = base64.b64encode(values.astype("<f4").tobytes()).decode() if packed else values
        return [replies.dumps({"object": "embedding", "index": index, "embedding": embedding})]

    head = {
        "object": "list",
        "model": model.name,
        "usage": {"prompt_tokens": residues, "total_tokens": residues},
    }
    return Order(
        tasks,
        lambda results: replies.json_object(
            head, data=replies.json_list(item(index, each.embedding) for index, each in enumerate(results))
        ),
    )


def _read_reply(body: Body) -> bytes:
    document = body.json()
    records = body.records(document)
    body.options(schemas.Strict, document or {})
    return replies.dumps(
        {"proteins": [vars(each) | {"length": each.length} for each in _proteins(body, records)]}
    )


async def _parsed(request: Request, parse: Callable[[Body], Parsed]) -> Parsed:
    body = await read_body(request)
    if body.is_small():
        return parse(body)
    async with Exchange.of(request).services.parsing:
        return await run_in_threadpool(parse, body)


async def _answer(request: Request, read_order: Callable[[Body, ModelIdentity], Order]) -> Response:
    exchange = Exchange.of(request)
    batcher = exchange.services.batcher
    batcher.check()
    model = batcher.engine.identity
    order = await _parsed(request, lambda body: read_order(body, model))
    size = sum(task.result_bytes for task in order.tasks)
    exchange.allowance.admit(order.tasks, size + max(task.working_bytes for task in order.tasks))
    exchange.end_stage("parse")

    work = Work(order.tasks)
    computed = asyncio.wrap_future(batcher.submit(work))
    # The body has been read, so the only message still to come is that the client has gone.
    gone: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([computed, gone], return_when=asyncio.FIRST_COMPLETED)
        if not computed.done():
            raise ClientDisconnect
    finally:
        gone.cancel()
        computed.cancel()
        exchange.allowance.release_tokens()
    exchange.end_stage("queue", work.started_at)
    exchange.end_stage("compute")

    pieces = order.serialise(replies.presented(order.tasks, computed.result()))
    if order.file_format is None:
        response = replies.reply(pieces, size <= order.small_bytes)
    else:
        format_ = FORMATS[order.file_format]
        response = replies.reply(pieces, size <= order.small_bytes, format_.media_type)
        response.headers["Content-Disposition"] = f'attachment; filename="embeddings{format_.suffixes[0]}"'
    # Lets a client that sends many requests notice a restart with another model.
    response.headers["X-Model-Digest"] = model.digest
    return response


def routes(model_name: str) -> APIRouter:
    """Options are declared for the docs and for an early refusal; `Body.options` joins them with the body's."""
    router = APIRouter(prefix="/v1", tags=["inference"])
    files: dict[int | str, Any] = {
        200: {"content": {FORMATS[name].media_type: {} for name in ("npz", "h5", "parquet")}}
    }
    named = {"sequences": [{"id": "ubiquitin", "sequence": UBIQUITIN}]}

    @router.post(
        "/embed",
        response_model=schemas.EmbedReply,
        responses=files,
        openapi_extra=request_body(schemas.Sequences, named, UBIQUITIN),
    )
    async def embed(request: Request, _: Annotated[schemas.EmbedOptions, Query()]) -> Response:
        """One row for each residue, or one pooled vector for each protein, in input order."""
        return await _answer(request, _embed_order)

    @router.post(
        "/predict",
        response_model=schemas.PredictReply,
        openapi_extra=request_body(schemas.Sequences, {"sequences": [MASKED_UBIQUITIN]}, MASKED_UBIQUITIN),
    )
    async def predict(request: Request, _: Annotated[schemas.PredictOptions, Query()]) -> Response:
        """The likeliest residues at every `<mask>` and at each of `positions`."""
        return await _answer(request, _predict_order)

    @router.post(
        "/score",
        response_model=schemas.ScoreReply,
        openapi_extra=request_body(
            schemas.WildType, {"sequence": UBIQUITIN, "mutants": ["I44A", "K6R:K48R"]}, UBIQUITIN
        ),
    )
    async def score(request: Request, _: Annotated[schemas.ScoreOptions, Query()]) -> Response:
        """How well mutants are tolerated; higher is better. Without `mutants`, all 20 residues at every position."""
        return await _answer(request, _score_order)

    @router.post(
        "/embeddings",
        openapi_extra=request_body(schemas.OpenAIRequest, {"model": model_name, "input": [UBIQUITIN]}),
    )
    async def openai_embeddings(request: Request) -> Response:
        """Mean-pooled embeddings in OpenAI's protocol."""
        return await _answer(request, _openai_order)

    @router.post(
        "/read",
        response_model=schemas.ReadReply,
        openapi_extra=request_body(schemas.Sequences, named, UBIQUITIN),
    )
    async def read(request: Request) -> Response:
        """The input as the other routes would read it. The model does not run."""
        reply = await _parsed(request, _read_reply)
        Exchange.of(request).allowance.hold_bytes(len(reply))
        return replies.reply([reply], small=False)

    return router
