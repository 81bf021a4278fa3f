"""A loopback HTTP server for the Hugging Face Hub endpoints that huggingface_hub uses to download a model."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

REPO_ID = "Helsinki-NLP/opus-mt-en-de"
STALL, DISCONNECT = "stall", "disconnect"


class MockHub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.files = files  # name -> content, of the repository REPO_ID
        self.commit = "a" * 40
        self.failures = {}  # substring of the URL path -> STALL, DISCONNECT, or (status, headers)
        self.requested_paths = []
        self.stop_event = threading.Event()


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requested_paths.append(path)
        failure = next((failure for substring, failure in hub.failures.items() if substring in path), None)
        file_name = path.rpartition("/")[2]
        if failure == STALL:
            hub.stop_event.wait(20)  # finite, so that a client without a timeout fails its test instead of hanging
        elif failure == DISCONNECT:
            self.close_connection = True
        elif failure:
            self.write_response(*failure)
        elif REPO_ID not in path:
            self.write_response(404, {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            self.write_json([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in hub.files])
        elif path.startswith("/api/models/"):
            self.write_json({"id": REPO_ID, "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]})
        elif file_name in hub.files:
            content = hub.files[file_name]
            etag = hashlib.sha256(content).hexdigest()
            self.write_response(200, {"X-Repo-Commit": hub.commit, "ETag": f'"{etag}"'}, content)
        else:
            self.write_response(404, {"X-Repo-Commit": hub.commit, "X-Error-Code": "EntryNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def write_json(self, value):
        self.write_response(200, {"Content-Type": "application/json"}, json.dumps(value).encode())

    def write_response(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
