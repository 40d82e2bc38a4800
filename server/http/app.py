"""The application: its routes, and those that describe the server."""

import dataclasses
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles

from lozenge.model.options import MAX_ID_CHARACTERS, MAX_RESIDUES
from lozenge.model.tasks import Pass
from lozenge.server.batcher import Batcher
from lozenge.server.http import inference, jobs
from lozenge.server.http.access import Access
from lozenge.server.http.admission import Admission
from lozenge.server.http.bodies import MAX_JSON_DEPTH
from lozenge.server.http.errors import error_response
from lozenge.server.http.exchange import ExchangeMiddleware, Services
from lozenge.server.http.metrics import Metrics
from lozenge.server.http.openapi import ERRORS
from lozenge.server.jobs.service import JobService
from lozenge.server.jobs.store import Status
from lozenge.server.settings import Limits, ServeSettings

PAGE = Path(__file__).parent / "page"
_PAGE_POLICY = (
    "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
)


def create_app(
    batcher: Batcher, job_service: JobService | None, settings: ServeSettings, limits: Limits
) -> FastAPI:
    services = Services(batcher, job_service, limits, Admission(limits), Metrics())

    def on_batch(passes: list[Pass], seconds: float) -> None:
        services.admission.observe(passes, seconds)
        services.metrics.observe_batch(passes)

    async def answer_error(_: Request, error: Exception) -> Response:
        return error_response(error)

    batcher.on_batch = on_batch
    app = FastAPI(
        title="Lozenge",
        summary="Protein embeddings, masked-residue predictions and variant scores",
        version=version("lozenge"),
        responses=ERRORS,
        redoc_url=None,
        # Only so that the docs offer a place for the key: `Access` checks it, before any body is read.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if settings.api_key else [],
        exception_handlers={HTTPException: answer_error, RequestValidationError: answer_error},
        # FastAPI's own OpenTelemetry would record validation failures with the input that caused them.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_middleware(ExchangeMiddleware, services, Access(settings))
    app.include_router(inference.routes(batcher.engine.name))
    app.include_router(jobs.routes())
    _add_status_routes(app, services)
    app.mount("/static", StaticFiles(directory=PAGE, follow_symlink=True))

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(PAGE / "index.html", headers={"Content-Security-Policy": _PAGE_POLICY})

    return app


def _add_status_routes(app: FastAPI, services: Services) -> None:
    engine, metrics = services.batcher.engine, services.metrics
    fixed = {
        "max_residues": MAX_RESIDUES,
        "max_id_characters": MAX_ID_CHARACTERS,
        "max_json_depth": MAX_JSON_DEPTH,
    }
    description = {
        "model": engine.name,
        "version": app.version,
        "fingerprint": engine.identity.fingerprint,
        "device": str(engine.device),
        "precision": engine.precision,
        "attention": engine.config.attention,
        "attention_backend": engine.attention_backend,
        "long_method": engine.config.long_method,
        "max_batch_tokens": engine.max_batch_tokens,
        "config": dataclasses.asdict(engine.config),
        "limits": dataclasses.asdict(services.limits) | fixed,
    }

    @app.get("/health", tags=["status"])
    async def health() -> dict[str, str]:
        """200 while the model is warm and working."""
        services.batcher.check()
        return {"status": "ok"}

    @app.get("/info", tags=["status"])
    async def info() -> dict[str, Any]:
        """The model, how it runs, and the limits on requests."""
        return description

    @app.get("/metrics", tags=["status"], response_class=Response)
    def prometheus_metrics() -> Response:
        metrics.queued_tokens.set(services.admission.tokens)
        metrics.held_bytes.set(services.admission.bytes)
        if services.jobs:
            running, counts = int(services.jobs.running is not None), services.jobs.store.counts()
            counts |= {"running": running, "queued": max(counts.get("queued", 0) - running, 0)}
            for status in get_args(Status):
                metrics.jobs.labels(status).set(counts.get(status, 0))
            metrics.jobs_bytes.set(services.jobs.store.bytes_used())
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)
