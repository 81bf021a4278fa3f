"""Reads a JSON, URL-encoded or multipart body into one schema, under limits of size and time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any
from urllib.parse import parse_qsl

import pydantic
from fastapi import HTTPException, Request
from starlette.types import Message

from transformer.errors import UserError
from transformer.server import limits

JSON_TYPE, FORM_TYPE, MULTIPART_TYPE = "application/json", "application/x-www-form-urlencoded", "multipart/form-data"
_MAX_REPORTED_ERRORS = 3
_MAX_FIELDS = 100


def describe_body(schema: type[pydantic.BaseModel], *media_types: str) -> dict[str, Any]:
    """For a route's `openapi_extra`. FastAPI's own parameters accept only one media type."""
    content = {media_type: {"schema": schema.model_json_schema()} for media_type in media_types}
    return {"requestBody": {"required": True, "content": content}}


def _limit_body_size(request: Request, max_bytes: int) -> Request:
    """Starlette's middleware for this answers in plain text, which LibreTranslate's clients cannot parse."""
    byte_count = 0

    def check_size(size: int) -> None:
        if size > max_bytes:
            raise HTTPException(413, f"The request body exceeds {max_bytes:,} bytes.")

    async def receive_message() -> Message:
        nonlocal byte_count
        message = await request.receive()
        byte_count += len(message.get("body", b""))
        check_size(byte_count)
        return message

    check_size(int(request.headers.get("content-length", 0)))
    return Request(request.scope, receive_message)


def _describe_errors(error: pydantic.ValidationError) -> str:
    # A value that fits no member of a union has one error for each. The last is that of the list, for q.
    messages = {str(details["loc"][:1]): details for details in error.errors()}.values()
    lines = [" ".join([*(f"{key}:" for key in x["loc"][:1]), x["msg"].removeprefix("Value error, ")]) for x in messages]
    return f"Invalid request: {'; '.join(lines[:_MAX_REPORTED_ERRORS])}."


async def _read_fields(request: Request, stack: AsyncExitStack) -> bytes | dict[str, Any]:
    """A form's fields, or else the body as JSON. As in LibreTranslate, fields may also be in the query string."""
    media_type, query = request.headers.get("content-type", "").lower(), request.scope["query_string"]
    items: list[tuple[str, Any]] = []
    if media_type.startswith(MULTIPART_TYPE):
        form = await stack.enter_async_context(request.form(max_files=1, max_part_size=limits.MAX_BODY_BYTES))
        items += form.multi_items()
    elif media_type.startswith(FORM_TYPE):  # Starlette would read the unescaped UTF-8 that curl sends as Latin-1
        query += b"&" + await request.body()
    elif data := await request.body():
        return data
    try:
        items += parse_qsl(query.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MAX_FIELDS)
    except ValueError:
        raise UserError(f"Invalid request: a form must be UTF-8, and have at most {_MAX_FIELDS} fields.") from None
    if len(dict(items)) < len(items):
        raise UserError("Invalid request: a field is repeated. To send a list, use JSON.")
    return dict(items)


@asynccontextmanager
async def read_body[S: pydantic.BaseModel](request: Request, schema: type[S], max_bytes: int) -> AsyncIterator[S]:
    """An uploaded file is deleted on exit."""
    async with AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(limits.MAX_BODY_SECONDS):
                fields = await _read_fields(_limit_body_size(request, max_bytes), stack)
            body = schema.model_validate_json(fields) if isinstance(fields, bytes) else schema.model_validate(fields)
        except TimeoutError:
            raise HTTPException(408, f"The request body took over {limits.MAX_BODY_SECONDS} seconds.") from None
        except pydantic.ValidationError as error:
            raise UserError(_describe_errors(error)) from None
        yield body
