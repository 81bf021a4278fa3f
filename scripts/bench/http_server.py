"""HTTP throughput and latency, against Python and against CTranslate2 behind the same HTTP stack.

The peer makes one `translate_batch` call for each request, on a thread, as LibreTranslate does. The load generator
shares the machine. Each figure is the best of --repeats interleaved runs.
"""

import argparse
import http.client
import json
import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from subprocess import Popen
from threading import local

import sacrebleu
from decoding import BenchmarkCase, load_ctranslate2

CLIENT_COUNT, LINES_PER_REQUEST, SINGLE_SENTENCE_COUNT = 16, 8, 100
type TranslateFunction = Callable[[list[str]], list[str]]


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for_port(port: int) -> None:
    for _ in range(1200):
        with suppress(OSError):
            connection = http.client.HTTPConnection("127.0.0.1", port)
            connection.request("GET", "/health")
            return connection.getresponse().close()
        time.sleep(0.1)
    raise SystemExit(f"No server answers on port {port}.")


@contextmanager
def start_server(model_path: Path) -> Iterator[tuple[int, Popen]]:
    port = find_free_port()
    with Popen([sys.executable, "-m", "transformer", "serve", model_path, "--port", str(port)]) as process:
        try:
            wait_for_port(port)
            yield port, process
        finally:
            process.terminate()


def run_peer_server(case: BenchmarkCase, port: int, options: dict) -> None:
    import uvicorn
    from fastapi import FastAPI

    app, translate_lines = FastAPI(), load_ctranslate2(case, batch_size=0, **options)

    @app.post("/translate")
    def translate_text(body: dict) -> dict:
        return {"translatedText": translate_lines(body["q"])}

    uvicorn.run(app, port=port, log_level="warning", timeout_keep_alive=3600)


def create_client(port: int, languages: dict[str, str]) -> TranslateFunction:
    """Each thread keeps its connection open."""
    state = local()

    def post_lines(lines: list[str]) -> list[str]:
        if time.monotonic() > getattr(state, "expiry_time", 0):  # the server closes an idle connection
            state.connection = http.client.HTTPConnection("127.0.0.1", port)
        body = json.dumps({"q": lines} | languages)
        state.connection.request("POST", "/translate", body, {"Content-Type": "application/json"})
        result = json.load(state.connection.getresponse())
        state.expiry_time = time.monotonic() + 2
        return result["translatedText"]

    return post_lines


def translate_concurrently(post_lines: TranslateFunction, lines: list[str]) -> list[str]:
    requests = [lines[start : start + LINES_PER_REQUEST] for start in range(0, len(lines), LINES_PER_REQUEST)]
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        return [line for response in pool.map(post_lines, requests) for line in response]


def time_call(function: TranslateFunction, lines: list[str]) -> tuple[float, list[str]]:
    start_time = time.perf_counter()
    outputs = function(lines)
    return time.perf_counter() - start_time, outputs


def main() -> None:
    from transformer import Translator
    from transformer.data.lines import read_lines
    from transformer.interop.ct2 import save_ctranslate2

    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "source", "reference"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    lines, references = list(read_lines(args.source)), list(read_lines(args.reference))
    translator, core_count = Translator.load(args.model, device="cpu"), os.cpu_count()
    translator.quiet, info = True, translator.model.info
    languages = {"source": info.source_lang, "target": info.target_lang}
    with ExitStack() as stack:
        export_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()), "exported")
        save_ctranslate2(translator.model, export_directory)
        post_lines = create_client(stack.enter_context(start_server(args.model))[0], languages)
        systems = {"Python, one call": translator.translate, "server": partial(translate_concurrently, post_lines)}
        case = BenchmarkCase(args.model, export_directory, "cpu", core_count, "int8", info.decode.beam, False, False)
        for use_vmap in (False, True) if translator.model.shortlist else (False,):
            port, options = find_free_port(), {"compute_type": "int8", "worker_count": core_count, "use_vmap": use_vmap}
            process = multiprocessing.get_context("spawn").Process(target=run_peer_server, args=(case, port, options))
            process.start()
            stack.callback(process.terminate)
            wait_for_port(port)
            name = "CTranslate2 server" + ", vmap" * use_vmap
            systems[name] = partial(translate_concurrently, create_client(port, languages))

        rounds = [[time_call(function, lines) for function in systems.values()] for _ in range(args.repeats)]
        results = dict(zip(systems, map(min, zip(*rounds, strict=True)), strict=True))
        for name, (seconds, outputs) in results.items():
            bleu, ratio = sacrebleu.corpus_bleu(outputs, [references]).score, seconds / results["server"][0]
            print(f"{name}: {len(lines) / seconds:.0f} lines/s, BLEU {bleu:.2f}; the server is {ratio:.2f}x as fast")
        print("The server's output equals Python's:", results["server"][1] == results["Python, one call"][1])
        latencies = [
            [1000 * time_call(function, [line])[0] for function in (translator.translate, post_lines)]
            for line in lines[:SINGLE_SENTENCE_COUNT]
        ]
        python_milliseconds = statistics.median(python for python, _ in latencies)
        overhead = statistics.median(server - python for python, server in latencies)
        print(f"One sentence, median: {python_milliseconds:.1f} ms in Python, and {overhead:.1f} ms more by HTTP")


if __name__ == "__main__":
    main()
