"""Runs the real server on a thread, on a free loopback port."""

import time
from contextlib import contextmanager
from threading import Event, Semaphore, Thread

import httpx2

from transformer.decoding.factory import BackendOptions
from transformer.server.app import create_app
from transformer.server.metrics import Metrics
from transformer.server.models import ModelRegistry, load_translators
from transformer.server.runner import bind_socket, create_server

API_KEY = "schlüssel"
ENGLISH_TO_GERMAN = {"source": "en", "target": "de"}


class ServerClient(httpx2.Client):
    def post_translation(self, q, **fields):
        return self.post("/translate", json={"q": q, **ENGLISH_TO_GERMAN, **fields})

    def post_file(self, name, content, **fields):
        return self.post("/translate_file", data=ENGLISH_TO_GERMAN | fields, files={"file": (name, content)})

    def get_metric(self, name, **labels):
        return self.metrics.registry.get_sample_value(name, labels) or 0


@contextmanager
def run_server(model_paths, api_key=None, glossary=None, memory=None):
    metrics = Metrics()
    registry = ModelRegistry(load_translators(model_paths, BackendOptions(device="cpu"), glossary, memory, metrics))
    server = create_server(create_app(registry, metrics, api_key, requires_loopback_host=not api_key))
    with bind_socket("127.0.0.1", 0, allows_remote_clients=False) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with ServerClient(base_url=url, timeout=60, trust_env=False) as client:
                client.url, client.metrics, client.registry = url, metrics, registry
                yield client
        finally:
            server.should_exit = True
            thread.join()


def wait_for_condition(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition is still false after 60 seconds"
        time.sleep(0.002)


class RoundGate:
    """Blocks each round of a server's first model until the test allows it, and records the rounds' sizes."""

    def __init__(self, client, monkeypatch):
        self.batcher = next(iter(client.registry.translators.values())).backend
        self.round_sizes, self.permits, self.opened = [], Semaphore(0), Event()
        search_batch = self.batcher.backend.search_batch

        def search_when_allowed(sources, options):
            self.round_sizes.append(len(sources))
            wait_for_condition(lambda: self.opened.is_set() or self.permits.acquire(blocking=False))
            return search_batch(sources, options)

        monkeypatch.setattr(self.batcher.backend, "search_batch", search_when_allowed)
        monkeypatch.setattr(self.batcher, "round_size", 32)
        monkeypatch.setattr("transformer.server.batcher._MAX_ROUND_SENTENCES", 32)
