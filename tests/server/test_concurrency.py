"""Batching, fairness, overload and disconnects. A gate holds each round, so that no test depends on timing."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.servers import ENGLISH_TO_GERMAN, RoundGate, run_server, wait_for_condition
from transformer.data.demo import generate_demo_pairs
from transformer.server import limits

SOURCES = list(dict.fromkeys(source for source, _ in generate_demo_pairs("train")))[:200]
LONG_LINE = " ".join(SOURCES)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(12) as pool:
        yield pool


@pytest.fixture
def gate(client, monkeypatch, pool):
    gate = RoundGate(client, monkeypatch)
    yield gate
    gate.opened.set()


def open_request(client, body, declared_length=None):
    connection = socket.create_connection((client.base_url.host, client.base_url.port))
    head = f"POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {declared_length or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def test_concurrent_requests_share_a_batch_and_get_their_own_results(client, gate, pool, default_translator):
    first = pool.submit(client.post_translation, SOURCES[0])
    wait_for_condition(lambda: gate.round_sizes)
    requests = [SOURCES[start : start + 3] for start in range(0, 30, 3)]
    futures = [pool.submit(client.post_translation, texts) for texts in requests]
    wait_for_condition(lambda: len(gate.batcher.searches) == 10)
    gate.opened.set()
    assert [x.result().json()["translatedText"] for x in futures] == list(map(default_translator.translate, requests))
    assert first.result().is_success and gate.round_sizes[:2] == [1, 30]


@pytest.mark.parametrize("kind", ["line", "html", "file", "other options"])
def test_short_request_waits_for_one_round_of_a_long_one(client, gate, pool, default_translator, kind):
    if kind == "file":
        long_future = pool.submit(client.post_file, "a.txt", "\n".join(SOURCES))
    else:
        long_future = pool.submit(client.post_translation, LONG_LINE, format="html" if kind == "html" else "text")
    wait_for_condition(lambda: gate.round_sizes)
    short_future = pool.submit(client.post_translation, SOURCES[-1], alternatives=int(kind == "other options"))
    wait_for_condition(lambda: len(gate.batcher.searches) == 2)
    gate.permits.release(3)  # of the seven rounds that the long request needs
    if kind == "other options":
        wait_for_condition(lambda: len(gate.round_sizes) == 4)
        gate.permits.release(3)
    assert [short_future.result().json()["translatedText"]] == default_translator.translate(SOURCES[-1:])
    assert not long_future.done()
    gate.opened.set()
    if kind == "line":
        assert [long_future.result().json()["translatedText"]] == default_translator.translate([LONG_LINE])
    assert long_future.result().is_success


def test_disconnect_frees_the_remaining_work(client, gate):
    def count_disconnects():
        return client.get_metric("transformer_requests_total", route="/translate", status="499")

    count = count_disconnects()
    with open_request(client, json.dumps(ENGLISH_TO_GERMAN | {"q": SOURCES}).encode()):
        wait_for_condition(lambda: gate.round_sizes)
    wait_for_condition(gate.batcher.searches[0].cancel_event.is_set)
    gate.opened.set()
    open_request(client, b"{", declared_length=100).close()
    wait_for_condition(lambda: count_disconnects() == count + 2)
    assert gate.round_sizes == [32] and client.get_metric("transformer_active_jobs", kind="text") == 0


def test_stalled_body_gets_408(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_SECONDS", 0.01)
    with open_request(client, b"{", declared_length=100) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_overload_gets_429_and_the_server_recovers(demo_run, monkeypatch, pool):
    monkeypatch.setattr(limits, "MAX_ACTIVE_REQUESTS", 3)
    monkeypatch.setattr(limits, "MAX_ACTIVE_FILES", 1)
    with run_server([demo_run]) as client:
        gate = RoundGate(client, monkeypatch)
        futures = [pool.submit(client.post_translation, source) for source in SOURCES[:3]]
        futures.append(pool.submit(client.post_file, "a.txt", SOURCES[0]))
        wait_for_condition(
            lambda: [client.get_metric("transformer_active_jobs", kind=x) for x in ("text", "file")] == [3, 1]
        )
        refusals = [client.post_translation("a"), client.post_file("a.txt", "a")]
        is_healthy = client.get("/health").is_success
        gate.opened.set()
        assert is_healthy and [(x.status_code, x.headers["Retry-After"]) for x in refusals] == [(429, "1")] * 2
        assert all(future.result().is_success for future in futures) and client.post_translation("a").is_success
