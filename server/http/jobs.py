"""The jobs routes."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse
from starlette.types import Message, Receive, Scope, Send

from lozenge.model.errors import InputError
from lozenge.model.operations import ModelIdentity
from lozenge.server.batcher import Unavailable
from lozenge.server.formats.outputs import FORMATS
from lozenge.server.http.bodies import Body, Upload
from lozenge.server.http.errors import NotFound, NotReady
from lozenge.server.http.exchange import Exchange
from lozenge.server.http.openapi import UBIQUITIN, request_body
from lozenge.server.http.schemas import TASK_OPTIONS, JobList, JobOptions, JobProgress, JobReply, Sequences
from lozenge.server.jobs.runner import skipped_list
from lozenge.server.jobs.service import JobService
from lozenge.server.jobs.spec import JobSpec
from lozenge.server.jobs.store import StoredJob

_FILE_OPTIONS = {"format", "key", "dtype"}


class _Download(FileResponse):
    """Starlette answers a bad range, or a file that has gone, in ways of its own."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unless_error(message: Message) -> None:
            if message.get("status", 0) >= 400:
                extent = Headers(raw=message["headers"]).get("content-range")
                raise HTTPException(message["status"], headers={"Content-Range": extent} if extent else None)
            await send(message)

        try:
            await super().__call__(scope, receive, send_unless_error)
        except (FileNotFoundError, RuntimeError):
            if Path(self.path).exists():
                raise
            raise NotFound("the job's file has been deleted") from None


def _service(request: Request) -> JobService:
    if service := Exchange.of(request).services.jobs:
        return service
    raise Unavailable("this server has no folder for jobs; start it with --jobs-dir")


def _find(request: Request, job_id: str) -> StoredJob:
    if job := _service(request).store.get(job_id):
        return job
    raise NotFound("there is no such job; it may have been deleted")


def _spec(options: JobOptions, model: ModelIdentity) -> JobSpec:
    # The docs' form sends every default, and those say nothing about the task.
    changed = options.model_dump(exclude_defaults=True).keys() - {"task", "skip_invalid"}
    task: str = options.task or next(
        (name for name, own in TASK_OPTIONS.items() if changed & own.model_fields.keys()), "embed"
    )
    own = TASK_OPTIONS[task]
    if foreign := sorted(changed - own.model_fields.keys() - (_FILE_OPTIONS if task == "embed" else set())):
        raise InputError(f"{foreign[0]} is not an option of the task {task}; leave it out")
    operation = own.operation(options).checked(model.config)
    format_name = {"embed": options.format, "predict": "jsonl", "score": "csv"}[task]
    return JobSpec(operation, model, format_name, "", options.key, options.dtype, options.skip_invalid)


def _described(service: JobService, job: StoredJob) -> JobReply:
    fields = dataclasses.asdict(job) | {"notes": json.loads(job.notes)}
    done, seconds_left = (job.tokens, 0.0) if job.status == "succeeded" else (0, None)
    running = service.running
    if running and running.job_id == job.id and job.status == "queued":
        fields |= {"status": "running", "error": running.waiting_for}
        done, seconds_left = running.done, running.seconds_left
    progress = JobProgress(
        fraction=done / job.tokens, tokens_done=done, tokens_total=job.tokens, seconds_left=seconds_left
    )
    return JobReply(**fields, progress=progress)


def _succeeded(request: Request, job_id: str) -> StoredJob:
    job = _find(request, job_id)
    if job.status != "succeeded":
        status = _described(_service(request), job).status
        raise NotReady(f"the job is {status}, so it has no result; follow it at /v1/jobs/{job.id}")
    return job


def routes() -> APIRouter:
    router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

    @router.post(
        "", status_code=202, openapi_extra=request_body(Sequences, {"sequences": [UBIQUITIN]}, UBIQUITIN)
    )
    async def submit_job(request: Request, response: Response, _: Annotated[JobOptions, Query()]) -> JobReply:
        """Check a FASTA file of any size, and queue it. The job survives a restart of the server."""
        services, service = Exchange.of(request).services, _service(request)
        services.batcher.check()
        upload = Upload(request, service.quota, "split the input")

        def accept(body: Body) -> StoredJob:
            document = body.json()
            records, options = body.records(document), body.options(JobOptions, document or {})
            return service.accept(submission, _spec(options, services.batcher.engine.identity), records)

        with service.submission() as submission, submission.input.open("w+b") as file:
            async for chunk in upload.chunks():
                submission.uploaded += len(chunk)
                service.claim(submission, submission.uploaded)
                await run_in_threadpool(file.write, chunk)
            async with services.indexing:
                job = await run_in_threadpool(
                    accept, Body(file, upload.fields, services.limits, service.quota)
                )
        response.headers["Location"] = f"/v1/jobs/{job.id}"
        return _described(service, job)

    @router.get("")
    def list_jobs(request: Request) -> JobList:
        """Oldest first."""
        service = _service(request)
        return JobList(jobs=[_described(service, job) for job in service.store.all()])

    @router.get("/{job_id}")
    def get_job(request: Request, job_id: str) -> JobReply:
        return _described(_service(request), _find(request, job_id))

    @router.get("/{job_id}/result", response_class=FileResponse)
    def get_result(request: Request, job_id: str) -> FileResponse:
        """The output file. `Range` resumes a download."""
        job = _succeeded(request, job_id)
        format_ = FORMATS[job.format]
        path = _service(request).result_path(job.id)
        return _Download(path, media_type=format_.media_type, filename=job.id + format_.suffixes[0])

    @router.get("/{job_id}/skipped", response_class=FileResponse)
    def get_skipped(request: Request, job_id: str) -> FileResponse:
        """The records that `skip_invalid` left out, as a table."""
        job = _succeeded(request, job_id)
        if not job.skipped:
            raise NotFound("the job skipped no records")
        return _Download(
            skipped_list(_service(request).result_path(job.id)), media_type="text/tab-separated-values"
        )

    @router.delete("/{job_id}")
    def delete_job(request: Request, job_id: str) -> JobReply:
        """Cancel a job that has not finished, or delete one that has. Either frees its disk."""
        service = _service(request)
        return _described(service, service.delete(_find(request, job_id)))

    return router
