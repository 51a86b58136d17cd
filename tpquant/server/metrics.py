"""The server's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "tpquant", registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(name, text, namespace="tpquant", registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, namespace="tpquant", registry=registry, buckets=_SECONDS)

        self.responses = counter("responses", "HTTP responses.", "status")
        self.finished = counter("sequences_finished", "Sequences that have ended.", "reason")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the prompts of sequences that have started.")
        self.cached_tokens = counter("cached_prompt_tokens", "Those of them that the prefix cache had.")
        self.generated_tokens = counter("generated_tokens", "New tokens.")
        self.running = gauge("sequences_running", "Sequences in the batch.")
        self.waiting = gauge("sequences_waiting", "Sequences that wait for a place in it.")
        self.cache_usage = gauge("kv_cache_usage_ratio", "The share of the cache's pages that sequences hold.")
        self.first_token = histogram("time_to_first_token_seconds", "From queueing a sequence to its first token.")
        self.duration = histogram("sequence_duration_seconds", "From queueing a sequence to its end.")
