"""Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from lozenge.model.tasks import Pass

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)
_POWERS = tuple(2**power for power in range(17))


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "lozenge_requests", "Requests answered", ["route", "status"], registry=registry
        )
        self.errors = Counter("lozenge_errors", "Requests that failed", ["status"], registry=registry)
        self.stages = Histogram(
            "lozenge_stage_seconds",
            "Time in each stage of a request",
            ["stage"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.queued_tokens = Gauge("lozenge_queued_tokens", "Tokens of admitted requests", registry=registry)
        self.held_bytes = Gauge(
            "lozenge_held_bytes", "Bytes of bodies and replies in memory", registry=registry
        )
        self.jobs = Gauge("lozenge_jobs", "Jobs in each status", ["status"], registry=registry)
        self.jobs_bytes = Gauge("lozenge_jobs_bytes", "Bytes of the jobs' quota in use", registry=registry)
        self._batch_tokens = Histogram(
            "lozenge_batch_tokens", "Tokens in a batch", buckets=_POWERS[5:], registry=registry
        )
        self._batch_sequences = Histogram(
            "lozenge_batch_sequences", "Sequences in a batch", buckets=_POWERS[:11], registry=registry
        )
        self._residues = Counter(
            "lozenge_residues", "Residues run, masked copies included", registry=registry
        )

    def observe_batch(self, passes: list[Pass]) -> None:
        tokens = sum(map(len, passes))
        self._batch_tokens.observe(tokens)
        self._batch_sequences.observe(len(passes))
        self._residues.inc(tokens - 2 * len(passes))
