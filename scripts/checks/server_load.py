"""Mixed load on `transformer serve`: valid, malformed and oversized requests, files, disconnects and bursts.

It checks every answer against that of Python, and prints the memory of the server each minute. It requires Linux.
"""

import argparse
import json
import random
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2

from transformer import Translator
from transformer.data.lines import read_lines
from transformer.server import limits

CLIENT_COUNT, BURST_CLIENT_COUNT = 8, 2 * limits.MAX_ACTIVE_REQUESTS
MAX_MEMORY_GROWTH = 1.05  # from the first half of the run to the second


class LoadClient:
    """Each `send_` method returns a label for its outcome, or raises if the answer is wrong or missing."""

    def __init__(self, url: str, languages: dict[str, str], translations: dict[str, str]) -> None:
        self.languages, self.translations, self.sources = languages, translations, list(translations)
        self.http = httpx2.Client(
            base_url=url, timeout=300, limits=httpx2.Limits(max_connections=None), trust_env=False
        )

    def send_text(self, rng: random.Random, counts: tuple[int, ...] = (1, 1, 8, 8, 100)) -> str:
        texts = rng.sample(self.sources, rng.choice(counts))
        response = self.http.post("/translate", json=self.languages | {"q": texts})
        if response.status_code != 429:
            assert response.json()["translatedText"] == [self.translations[text] for text in texts]
        return f"text {response.status_code}"

    def send_file(self, rng: random.Random) -> str:
        texts = rng.sample(self.sources, 30)
        response = self.http.post("/translate_file", data=self.languages, files={"file": ("a.txt", "\n".join(texts))})
        if response.status_code != 429:
            content = self.http.get(response.json()["translatedFileUrl"]).text
            assert content == "".join(self.translations[text] + "\n" for text in texts)
        return f"file {response.status_code}"

    def send_invalid(self, rng: random.Random) -> str:
        too_long = json.dumps(self.languages | {"q": "a" * (limits.MAX_CHARACTERS + 1)})
        body, status = rng.choice(
            [(rng.randbytes(99), 400), (too_long, 400), (b" " * (limits.MAX_BODY_BYTES + 1), 413)]
        )
        assert self.http.post("/translate", content=body).status_code == status
        return f"invalid {status}"

    def send_and_disconnect(self, rng: random.Random) -> str:
        body = json.dumps(self.languages | {"q": rng.sample(self.sources, 300)}).encode()
        head = f"POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        with socket.create_connection((self.http.base_url.host, self.http.base_url.port)) as connection:
            connection.sendall(head + body[: rng.choice([10, len(body)])])
            time.sleep(rng.random() / 10)
        return "disconnect"

    def send_mixed_requests(self, seed: int, deadline: float) -> list[str]:
        rng, labels = random.Random(seed), []
        senders = [self.send_text] * 5 + [self.send_file, self.send_invalid, self.send_and_disconnect]
        while time.monotonic() < deadline:
            labels.append(rng.choice(senders)(rng))
        return labels

    def read_metric(self, pattern: str) -> float:
        return sum(map(float, re.findall(rf"^{pattern} (\S+)", self.http.get("/metrics").text, re.MULTILINE)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("source", type=Path, help="at least 300 distinct lines")
    parser.add_argument("--minutes", type=int, default=10)
    args = parser.parse_args()
    translator, sources = Translator.load(args.model), list(read_lines(args.source))
    translator.quiet, info = True, translator.model.info
    translations = dict(zip(sources, translator.translate(sources), strict=True))
    command = [sys.executable, "-m", "transformer", "serve", args.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1]
            client = LoadClient(url, {"source": info.source_lang, "target": info.target_lang}, translations)
            outcomes, megabytes, start_time = Counter(), [], time.monotonic()
            for minute in range(1, args.minutes + 1):
                with ThreadPoolExecutor(CLIENT_COUNT + BURST_CLIENT_COUNT) as pool:
                    seeds = range(1000 * minute, 1000 * minute + BURST_CLIENT_COUNT)
                    deadline = start_time + 60 * minute
                    futures = [pool.submit(client.send_mixed_requests, seed, deadline) for seed in seeds[:CLIENT_COUNT]]
                    outcomes.update(pool.map(lambda seed: client.send_text(random.Random(seed), (40,)), seeds))
                    outcomes.update(label for future in futures for label in future.result())
                megabytes.append(client.read_metric("process_resident_memory_bytes") / 2**20)
                print(f"minute {minute}: {megabytes[-1]:.0f} MB, {dict(sorted(outcomes.items()))}", flush=True)
            assert outcomes["text 429"] and client.send_text(random.Random(0)) == "text 200"
            assert client.read_metric(r"transformer_active_jobs\S+") == 0
            assert max(megabytes) <= MAX_MEMORY_GROWTH * max(megabytes[: max(1, args.minutes // 2)])
        finally:
            server.terminate()
        assert not (log := server.stderr.read()), log
    print("Every answer was right, overload got 429, and memory grew by under 5% in the second half.")


if __name__ == "__main__":
    main()
