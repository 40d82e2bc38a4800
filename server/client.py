"""A client for a Lozenge server. It imports no torch."""

import io
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx

from lozenge.model.errors import LozengeError
from lozenge.model.files import published
from lozenge.model.operations import Embed, ModelIdentity, Operation, Predict
from lozenge.model.options import DEFAULT_TOP_K, Pooling, ScoreMethod
from lozenge.model.packing import fill_batches
from lozenge.model.proteins import Many, as_proteins
from lozenge.model.results import Candidate, Embedding, Prediction, Scores, Site
from lozenge.model.tasks import Task
from lozenge.server.formats import npz
from lozenge.server.formats.fasta import read_fasta

# A string is one sequence, and a Path is a FASTA file.
Inputs = str | Path | Many
JobState = dict[str, Any]

# Requests are kept well under the server's limits, so that a retry costs little and others get a turn.
_LIMIT_SHARE = 0.25
_BATCHES_IN_REQUEST = 32
_JSON_BYTES_PER_RECORD = 4


class ServerError(LozengeError):
    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Client:
    def __init__(
        self, url: str = "http://127.0.0.1:8000", api_key: str | None = None, patience: float = 600
    ) -> None:
        """`api_key` defaults to LOZENGE_API_KEY. A busy or restarting server is retried for `patience` seconds."""
        key = (api_key or os.environ.get("LOZENGE_API_KEY", "")).strip()
        try:
            self._http = httpx.Client(
                # OpenAI's SDK wants the address with /v1, so people have it in that form.
                base_url=(url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1"),
                headers={b"Authorization": f"Bearer {key}".encode()} if key else {},
                timeout=httpx.Timeout(None, connect=10),
                event_hooks={"response": [lambda _: setattr(self, "_has_answered", True)]},
            )
        except httpx.InvalidURL as error:
            raise ServerError(
                f"{url!r} is not a server's address ({error}); write one like http://host:8000"
            ) from None
        self._patience, self._has_answered = patience, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    @cached_property
    def info(self) -> dict[str, Any]:
        return self._request("GET", "/info").json()

    @cached_property
    def model(self) -> ModelIdentity:
        return ModelIdentity.from_dict({**self.info, "name": self.info["model"]})

    def embed(self, inputs: Inputs, pooling: Pooling = "none", layer: int = -1) -> list[Embedding]:
        """In input order. `result.embedding` is a numpy array."""
        return list(self.iter_embed(inputs, pooling, layer))

    def iter_embed(self, inputs: Inputs, pooling: Pooling = "none", layer: int = -1) -> Iterator[Embedding]:
        options = {"pooling": pooling, "layer": layer, "format": "npz"}
        for tasks, response in self._in_pieces("/v1/embed", inputs, Embed(pooling, layer), options):
            for task, values in zip(tasks, npz.read(io.BytesIO(response.content)), strict=True):
                yield task.present(values)

    def predict(
        self, inputs: Inputs, positions: Sequence[int] = (), top_k: int = DEFAULT_TOP_K
    ) -> list[Prediction]:
        results = []
        operation = Predict(positions, top_k).checked(self.model.config)
        for tasks, response in self._in_pieces("/v1/predict", inputs, operation, vars(operation)):
            for task, result in zip(tasks, response.json()["results"], strict=True):
                sites = [
                    Site(site["position"], [Candidate(**each) for each in site["top"]])
                    for site in result["predictions"]
                ]
                results.append(
                    Prediction(task.protein.id, task.protein.original_id, result["length"], sites, task.notes)
                )
        return results

    def score(
        self,
        sequence: str,
        mutants: Sequence[str] | None = None,
        method: ScoreMethod = "masked",
        offset: int = 1,
    ) -> Scores:
        body = {
            "sequence": sequence,
            "mutants": None if mutants is None else list(mutants),
            "method": method,
            "offset": offset,
        }
        reply = self._request("POST", "/v1/score", json=body).json()
        return Scores("sequence_1", reply["mutants"], reply["scores"], tuple(reply["notes"]))

    def submit(self, fasta: str | Path, **options: Any) -> JobState:
        """Upload a FASTA file as a job. `options` are those of POST /v1/jobs."""
        with Path(fasta).open("rb") as file:

            def attempt() -> httpx.Response:
                file.seek(0)
                return _checked(self._http.post("/v1/jobs", params=options, content=file))

            # If the connection breaks after the upload, the job may exist, and a retry would double it.
            return self._retried(attempt, httpx.ConnectError).json()

    def job(self, job_id: str) -> JobState:
        return self._request("GET", _job_path(job_id)).json()

    def jobs(self) -> list[JobState]:
        return self._request("GET", "/v1/jobs").json()["jobs"]

    def delete(self, job_id: str) -> JobState:
        return self._request("DELETE", _job_path(job_id)).json()

    def wait(self, job_id: str, on_progress: Callable[[JobState], object] = lambda _: None) -> JobState:
        """Follow a job until it has succeeded. Raises if it fails or is cancelled."""
        pause = 0.05
        while True:
            state = self.job(job_id)
            on_progress(state)
            if state["status"] == "succeeded":
                return state
            if state["status"] not in ("queued", "running"):
                raise ServerError(f"the job ended as {state['status']}: {state['error'] or 'it was deleted'}")
            time.sleep(pause)
            pause = min(1.05 * pause, 2.0)

    def download(self, job_id: str, path: str | Path) -> Path:
        """Save a job's result. A broken download goes on where it stopped, and `path` appears only when whole."""
        with published(Path(path)) as draft, draft.open("wb") as file:

            def attempt() -> None:
                headers = {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
                with self._http.stream("GET", f"{_job_path(job_id)}/result", headers=headers) as response:
                    if _checked(response).status_code != httpx.codes.PARTIAL_CONTENT:
                        file.seek(0)
                        file.truncate()
                    file.writelines(response.iter_bytes())

            self._retried(attempt)
        return Path(path)

    def _in_pieces(
        self, route: str, inputs: Inputs, operation: Operation, options: dict[str, Any]
    ) -> Iterator[tuple[Sequence[Task[Any]], httpx.Response]]:
        """Cleaned and named here, so that ids stay distinct and record numbers right across requests."""
        config, limits = self.model.config, self.info["limits"]
        operation = operation.checked(config)
        proteins = read_fasta(inputs) if isinstance(inputs, Path) else as_proteins(inputs)
        most_tokens = min(
            limits["max_request_tokens"],
            limits["max_queued_tokens"],
            _BATCHES_IN_REQUEST * self.info["max_batch_tokens"] / _LIMIT_SHARE,
        )
        most_text = min(limits["max_body_bytes"], limits["max_decompressed_bytes"])

        def share(task: Task[Any]) -> float:
            text = len(task.protein.sequence) + _JSON_BYTES_PER_RECORD
            return max(
                task.tokens / most_tokens,
                task.result_bytes / limits["max_held_bytes"],
                text / most_text,
                1 / limits["max_records"],
            )

        for tasks in fill_batches(
            (operation.task(protein, config) for protein in proteins), _LIMIT_SHARE, share
        ):
            response = self._request(
                "POST", route, json={"sequences": [task.protein.sequence for task in tasks], **options}
            )
            if response.headers.get("X-Model-Digest") != self.model.digest:
                raise ServerError(
                    "the server now has another model or other settings; start again with a new client"
                )
            yield tasks, response

    def _request(self, method: str, path: str, **details: Any) -> httpx.Response:
        return self._retried(lambda: _checked(self._http.request(method, path, **details)))

    def _retried(self, attempt: Callable[[], Any], passing: type[Exception] = httpx.TransportError) -> Any:
        deadline, pause = None, 0.1
        while True:
            try:
                return attempt()
            except _TryLater as error:
                failure, asked = error.failure, error.seconds
            except httpx.TransportError as error:
                failure, asked = (
                    ServerError(f"cannot reach {self._http.base_url} ({error}); is the server running?"),
                    0.0,
                )
                # A server that has never answered is more likely a wrong address than a restart.
                if not (self._has_answered and isinstance(error, passing)):
                    raise failure from None
            deadline = deadline or time.monotonic() + self._patience
            delay = max(asked, pause) * random.uniform(1, 1.5)
            if time.monotonic() + delay > deadline:
                raise failure
            time.sleep(delay)
            pause = min(2 * pause, 10.0)


class _TryLater(Exception):
    def __init__(self, failure: ServerError, seconds: float) -> None:
        self.failure, self.seconds = failure, seconds


def _job_path(job_id: str) -> str:
    return f"/v1/jobs/{quote(job_id, safe='')}"


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    try:
        detail = response.json()["error"]
        failure = ServerError(detail["message"], response.status_code, detail["code"])
    except (ValueError, KeyError, TypeError):  # a proxy's own page
        failure = ServerError(
            f"{response.url} answered {response.status_code}; is it a Lozenge server?", response.status_code
        )
    if response.status_code in (httpx.codes.TOO_MANY_REQUESTS, httpx.codes.SERVICE_UNAVAILABLE):
        asked = response.headers.get("Retry-After", "")
        raise _TryLater(failure, float(asked) if asked.isdecimal() else 0.0)
    raise failure
