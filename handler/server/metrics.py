"""The Prometheus page: what the gateway counts, and the figures that the worker last reported."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..messages import Json

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
# Each label is kept for ever, and an adapter root may hold any number of adapters.
MAX_ADAPTER_LABELS = 64
_OTHER_ADAPTERS = "(other)"
_RENAMED = {"running": "instances_running", "waiting": "instances_waiting"}


class Metrics(Collector):
    def __init__(self) -> None:
        self.worker_figures: Json = {}
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self.requests = Counter(
            "marula_requests", "Finished requests", ["route", "status"], registry=registry
        )
        self.duration = Histogram(
            "marula_request_seconds",
            "Time to a good reply's end",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.first_token = Histogram(
            "marula_first_token_seconds",
            "Time to a request's first output",
            buckets=_SECONDS,
            registry=registry,
        )
        self._labelled: set[str] = set()
        self._adapter_requests = Counter(
            "marula_adapter_requests", "Requests that ran", ["adapter", "status"], registry=registry
        )
        self._adapter_duration = Histogram(
            "marula_adapter_request_seconds",
            "Time to a good reply's end",
            ["adapter"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._adapter_tokens = Counter(
            "marula_adapter_tokens", "Tokens of finished instances", ["adapter", "kind"], registry=registry
        )
        self.open_requests = Gauge("marula_requests_open", "Requests that run or wait", registry=registry)
        self.ready = Gauge("marula_ready", "1 while health answers 200", registry=registry)
        self.restarts = Counter("marula_worker_restarts", "Workers that died", registry=registry)

    def count(self, route: str, status: int, seconds: float, tokens: dict[str, list[int]]) -> None:
        """`tokens` has the prompt and completion tokens of each adapter that the request used."""
        self.requests.labels(route, status).inc()
        if status == 200:
            self.duration.labels(route).observe(seconds)
        labels = {name: self._label(name) for name in tokens}
        for label in set(labels.values()):
            self._adapter_requests.labels(label, status).inc()
            if status == 200:
                self._adapter_duration.labels(label).observe(seconds)
        for name, (prompt, completion) in tokens.items():
            self._adapter_tokens.labels(labels[name], "prompt").inc(prompt)
            self._adapter_tokens.labels(labels[name], "completion").inc(completion)

    def _label(self, adapter: str) -> str:
        if len(self._labelled) < MAX_ADAPTER_LABELS:
            self._labelled.add(adapter)
        return adapter if adapter in self._labelled else _OTHER_ADAPTERS

    def collect(self) -> Iterator[Metric]:
        memory = GaugeMetricFamily("marula_memory_bytes", "The worker's memory", labels=["device", "kind"])
        for name, value in self.worker_figures.items():
            if name == "memory":
                for device, kinds in value.items():
                    for kind, size in kinds.items():
                        memory.add_metric([device, kind], size)
            else:
                family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                name = _RENAMED.get(name, name)
                yield family(f"marula_{name}", name.replace("_", " ").capitalize(), value=value)
        yield memory

    def page(self) -> bytes:
        return generate_latest(self._registry)
