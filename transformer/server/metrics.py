"""Prometheus metrics. No label holds anything that a client wrote."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "transformer_requests", "Requests. Status 499 is a disconnect.", ["route", "status"], registry=registry
        )
        self.request_seconds = Histogram("transformer_request_seconds", "Response time.", ["route"], registry=registry)
        self.active_jobs = Gauge("transformer_active_jobs", "Requests in progress.", ["kind"], registry=registry)
        self.round_sentences = Histogram(
            "transformer_batch_sentences",
            "Sentences that were searched together.",
            buckets=[4**exponent for exponent in range(7)],
            registry=registry,
        )
