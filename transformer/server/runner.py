"""Binds the socket, loads the models and runs uvicorn."""

import gc
import logging
import socket
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from transformer.decoding.factory import BackendOptions
from transformer.errors import UserError
from transformer.server import limits
from transformer.server.app import create_app
from transformer.server.metrics import Metrics
from transformer.server.middleware import is_loopback
from transformer.server.models import ModelRegistry, load_translators

logger = logging.getLogger(__name__)


def bind_socket(host: str, port: int, allows_remote_clients: bool) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not allows_remote_clients and not is_loopback(str(address[0])):
            raise UserError(
                f"--host {host} is not loopback, so it requires an API key. Set the environment variable "
                "TRANSFORMER_API_KEY, or pass --no-api-key to let anyone who can connect translate."
            )
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise UserError(f"Cannot listen on {host} port {port}: {error.strerror}. Change --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a response's body waits for a delayed ACK
    return listener


def create_server(app: FastAPI) -> uvicorn.Server:
    """It has no access log, because a query string can hold text or a key."""
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # its errors quote the body
    config = uvicorn.Config(
        app, log_level="warning", access_log=False, ws="none", limit_concurrency=limits.MAX_CONNECTIONS
    )
    return uvicorn.Server(config)


def serve_models(
    paths: list[Path],
    host: str,
    port: int,
    api_key: str | None,
    allows_anyone: bool,
    backend_options: BackendOptions,
    glossary: str | None,
    memory: str | None,
) -> None:
    """Runs until SIGINT or SIGTERM, and then finishes the requests in flight."""
    if api_key and allows_anyone:
        raise UserError("--no-api-key conflicts with TRANSFORMER_API_KEY. Remove one of them.")
    is_public = bool(api_key) or allows_anyone
    with bind_socket(host, port, is_public) as listener:
        metrics = Metrics()
        registry = ModelRegistry(load_translators(paths, backend_options, glossary, memory, metrics))
        for translator in registry.translators.values():
            translator.translate(["A warm-up."])
        server = create_server(create_app(registry, metrics, api_key, requires_loopback_host=not is_public))
        gc.freeze()  # otherwise each full collection would pause all requests to scan torch's objects
        address, bound_port = listener.getsockname()[:2]
        directions = ", ".join(" to ".join(pair) for pair in registry.translators)
        logger.info(f"Serving {directions} at http://{f'[{address}]' if ':' in address else address}:{bound_port}")
        server.run([listener])
