"""What applies to every request: the Host check, security headers, metrics, and errors that leak no text."""

import ipaddress
import logging
import time
import traceback
from contextlib import suppress

from fastapi.responses import JSONResponse
from starlette.datastructures import URL, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from transformer.server.metrics import Metrics

logger = logging.getLogger(__name__)

_SECURITY_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store", "Referrer-Policy": "no-referrer"}
_DISCONNECT_STATUS = 499  # nginx's convention


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _has_loopback_host(scope: Scope) -> bool:
    with suppress(ValueError):
        return is_loopback(URL(scope=scope).hostname or "")
    return False


class GuardMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics, requires_loopback_host: bool) -> None:
        """`requires_loopback_host` stops a web page that rebinds its name to loopback, and an unintended proxy."""
        self.app, self.metrics, self.requires_loopback_host = app, metrics, requires_loopback_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start_time, status = time.perf_counter(), 0

        async def send_message(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        async def send_error(status_code: int, message: str) -> None:
            if not status:
                await JSONResponse({"error": message}, status_code)(scope, receive, send_message)

        try:
            if self.requires_loopback_host and not _has_loopback_host(scope):
                await send_error(403, "The Host is not loopback. Set TRANSFORMER_API_KEY, or pass --no-api-key.")
            else:
                await self.app(scope, receive, send_message)
        except ClientDisconnect:
            await send_error(_DISCONNECT_STATUS, "The client disconnected.")
        except Exception as error:
            # Without the exception's message, which may quote the request.
            logger.error(
                f"A request failed with {type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__))}"
            )
            await send_error(500, f"Internal error: {type(error).__name__}.")
        route = getattr(scope.get("route"), "path", "other")
        self.metrics.requests.labels(route, status).inc()
        self.metrics.request_seconds.labels(route).observe(time.perf_counter() - start_time)
