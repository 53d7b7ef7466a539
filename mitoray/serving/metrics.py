"""What Prometheus reads at /metrics."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "mitoray", "registry": self.registry}
        self.requests = Counter("requests", "Requests answered.", ["route", "status"], **ours)
        self.seconds = Histogram("request_seconds", "Latency.", ["route"], buckets=SECONDS, **ours)
        self.detections = Counter("detections", "Mitoses found.", ["model"], **ours)
