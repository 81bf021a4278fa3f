"""The routes."""

import secrets
from pathlib import Path
from typing import Any
from urllib.parse import quote

import prometheus_client
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException as StarletteHTTPException

from transformer.errors import UserError
from transformer.server import limits, schemas
from transformer.server.bodies import FORM_TYPE, JSON_TYPE, MULTIPART_TYPE, describe_body, read_body
from transformer.server.downloads import DownloadStore
from transformer.server.jobs import JobPool
from transformer.server.metrics import Metrics
from transformer.server.middleware import GuardMiddleware
from transformer.server.models import ModelRegistry
from transformer.server.translation import FILE_SUFFIXES, translate_texts, translate_upload

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_PAGE_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_BODY_TYPES = JSON_TYPE, FORM_TYPE, MULTIPART_TYPE


async def _render_error(request: Request, error: Exception) -> Response:
    if isinstance(error, StarletteHTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": str(error)}, 400)


def create_app(registry: ModelRegistry, metrics: Metrics, api_key: str | None, requires_loopback_host: bool) -> FastAPI:
    app = FastAPI(
        title="transformer",
        summary="Translation, with LibreTranslate's API.",
        docs=None,  # its page loads scripts from a CDN
        telemetry={"tracing": False, "metrics": False, "logs": False},  # it would record query strings and messages
        responses={"4XX": {"model": schemas.ErrorResponse}},
        exception_handlers={UserError: _render_error, StarletteHTTPException: _render_error},
    )
    app.add_middleware(GuardMiddleware, metrics=metrics, requires_loopback_host=requires_loopback_host)
    if api_key:  # without a key, any web page could otherwise read the translation memory through the user's browser
        app.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["GET", "POST"], allow_headers=["*"])
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    app.mount("/swagger", StaticFiles(packages=[("fastapi_swagger", "resources")]))
    text_jobs, file_jobs = JobPool(limits.MAX_ACTIVE_REQUESTS, "requests"), JobPool(limits.MAX_ACTIVE_FILES, "files")
    metrics.active_jobs.labels("text").set_function(lambda: text_jobs.active_count)
    metrics.active_jobs.labels("file").set_function(lambda: file_jobs.active_count)
    downloads, languages = DownloadStore(), registry.list_languages()

    def check_key(request: Request, body_key: str | None = None) -> None:
        header = request.headers.get("authorization", "").encode("latin-1")  # its bytes as sent
        key = body_key.encode() if body_key else header.removeprefix(b"Bearer ")
        if api_key and not secrets.compare_digest(key, api_key.encode()):
            raise HTTPException(403, "Invalid API key." if key else "This server requires api_key.")

    @app.post(
        "/translate",
        response_model_exclude_none=True,
        openapi_extra=describe_body(schemas.TranslateRequest, *_BODY_TYPES),
    )
    async def translate_text(request: Request) -> schemas.TranslateResponse:
        async with read_body(request, schemas.TranslateRequest, limits.MAX_BODY_BYTES) as body:
            check_key(request, body.api_key)
            return await text_jobs.run_job(request, lambda: translate_texts(registry, body))

    @app.post("/translate_file", openapi_extra=describe_body(schemas.FileRequest, MULTIPART_TYPE))
    async def translate_file(request: Request) -> schemas.FileResponse:
        file_jobs.check_capacity()
        async with read_body(request, schemas.FileRequest, limits.MAX_UPLOAD_BYTES) as body:
            check_key(request, body.api_key)
            downloads.check_capacity()
            file = await file_jobs.run_job(request, lambda: translate_upload(registry, body))
        url = request.url_for("download_file", token=downloads.add_file(file))
        return schemas.FileResponse(translatedFileUrl=str(url), warnings=file.warnings)

    @app.get("/download_file/{token}", response_class=Response)
    async def download_file(token: str) -> Response:
        file = downloads.take_file(token)
        disposition = f"attachment; filename*=utf-8''{quote(file.name, safe='')}"
        return Response(
            file.content, media_type="application/octet-stream", headers={"Content-Disposition": disposition}
        )

    @app.post("/detect", openapi_extra=describe_body(schemas.TextRequest, *_BODY_TYPES))
    async def detect_language(request: Request) -> list[schemas.Detection]:
        async with read_body(request, schemas.TextRequest, limits.MAX_BODY_BYTES) as body:
            check_key(request, body.api_key)
            return await text_jobs.run_job(request, lambda: registry.detect_languages(body.texts))

    @app.get("/languages")
    async def list_languages() -> list[schemas.Language]:
        return languages

    @app.get("/frontend/settings")
    async def get_settings() -> dict[str, Any]:
        names = {language.code: language.name for language in languages}
        source, target = ({"code": code, "name": names[code]} for code in next(iter(registry.translators)))
        return {
            "apiKeys": bool(api_key),
            "keyRequired": bool(api_key),
            "charLimit": limits.MAX_CHARACTERS,
            "frontendTimeout": 250,  # milliseconds from a keystroke to its request
            "suggestions": False,
            "filesTranslation": True,
            "supportedFilesFormat": FILE_SUFFIXES,
            "language": {"source": source, "target": target},
        }

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def get_metrics(request: Request) -> Response:
        check_key(request)
        content = prometheus_client.generate_latest(metrics.registry)
        return Response(content, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/docs", include_in_schema=False)
    async def get_openapi_page() -> Response:
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title="Translation API",
            swagger_js_url="swagger/swagger-ui-bundle.js",
            swagger_css_url="swagger/swagger-ui.css",
            swagger_favicon_url="data:,",
            swagger_ui_parameters={"validatorUrl": None},
        )

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        content = (_STATIC_DIRECTORY / "index.html").read_bytes()
        return HTMLResponse(content, headers={"Content-Security-Policy": _PAGE_POLICY})

    return app
