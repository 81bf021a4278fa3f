"""`transformer serve` as a process."""

import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import CLI_COMMAND, run_cli, start_process, wait_until
from tests.server.servers import ENGLISH_TO_GERMAN, ServerClient
from transformer.data.demo import generate_demo_pairs


def test_sigterm_finishes_the_request_in_flight_and_no_text_is_logged(demo_run, tmp_path, default_translator):
    log_path, sources = tmp_path / "log", [source for source, _ in generate_demo_pairs("train")[:1000]]
    environment = os.environ | {"TRANSFORMER_API_KEY": "secret"}
    process = start_process([*CLI_COMMAND, "serve", demo_run, "--port", "0"], log_path, env=environment)
    try:
        wait_until(lambda: "Serving en to de at http://127.0.0.1:" in log_path.read_text(), process)
        url, headers = re.search(r"http://\S+", log_path.read_text())[0], {"Authorization": "Bearer secret"}
        with ServerClient(base_url=url, timeout=60, trust_env=False) as client, ThreadPoolExecutor() as pool:
            assert client.post("/translate", params=ENGLISH_TO_GERMAN | {"q": sources[0]}).status_code == 403
            multipart_header = {"Content-Type": "multipart/form-data; boundary=a"}
            assert client.post("/translate", content=sources[0], headers=multipart_header).status_code == 400
            future = pool.submit(client.post_translation, sources, api_key="secret", alternatives=1)
            wait_until(lambda: 'jobs{kind="text"} 1' in client.get("/metrics", headers=headers).text, process)
            process.send_signal(signal.SIGTERM)
            assert future.result().json()["translatedText"] == default_translator.translate(sources)
        assert process.wait(30) == 128 + signal.SIGTERM
    finally:
        process.kill()
    assert len(log_path.read_text().splitlines()) == 1


@pytest.mark.parametrize(
    ("arguments", "key", "message"),
    [(["--host", "0.0.0.0"], "", "requires an API key"), (["--no-api-key"], "secret", "conflicts")],
)
def test_unsafe_or_contradictory_access_is_refused_before_binding(demo_run, monkeypatch, arguments, key, message):
    monkeypatch.setenv("TRANSFORMER_API_KEY", key)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("a socket was bound"))
    result = run_cli("serve", demo_run, *arguments)
    assert result.exit_code == 1 and message in result.stderr


def test_port_in_use_is_named(demo_run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert f"Cannot listen on 127.0.0.1 port {port}" in run_cli("serve", demo_run, "--port", port).stderr
