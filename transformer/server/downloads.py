"""Translated files, which stay in memory until their one download or their expiry."""

import asyncio
import secrets

from fastapi import HTTPException

from transformer.server import limits
from transformer.server.jobs import make_overload_error
from transformer.server.translation import TranslatedFile


class DownloadStore:
    """Use it only on the event loop's thread."""

    def __init__(self) -> None:
        self.files: dict[str, TranslatedFile] = {}

    def check_capacity(self) -> None:
        """Call it before translating, so that no finished work is refused."""
        byte_count = sum(len(file.content) for file in self.files.values())
        if byte_count >= limits.MAX_DOWNLOAD_BYTES or len(self.files) >= limits.MAX_DOWNLOAD_COUNT:
            raise make_overload_error("too many translated files wait for their download")

    def add_file(self, file: TranslatedFile) -> str:
        """Returns the token that authorizes the download."""
        token = secrets.token_urlsafe()
        self.files[token] = file
        asyncio.get_running_loop().call_later(limits.DOWNLOAD_SECONDS, self.files.pop, token, None)
        return token

    def take_file(self, token: str) -> TranslatedFile:
        if token not in self.files:
            raise HTTPException(404, "The file has been downloaded already, or has expired. Translate it again.")
        return self.files.pop(token)
