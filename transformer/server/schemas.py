"""The request and response bodies. Their names are LibreTranslate's."""

from typing import Annotated, Any, Literal, Self

from fastapi import UploadFile
from pydantic import BaseModel, BeforeValidator, Field, model_validator
from starlette.datastructures import UploadFile as ParsedFile

from transformer.server import limits

Code = Annotated[str, Field(min_length=1, max_length=35)]


class KeyedRequest(BaseModel):
    api_key: str | None = None


class TextRequest(KeyedRequest):
    q: str | Annotated[list[str], Field(max_length=limits.MAX_TEXT_COUNT)] = Field(description="One text, or a list.")

    @property
    def texts(self) -> list[str]:
        return [self.q] if isinstance(self.q, str) else self.q

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if (length := sum(map(len, self.texts))) > limits.MAX_CHARACTERS:
            raise ValueError(
                f"q has {length:,} characters, and the limit is {limits.MAX_CHARACTERS:,}. Use /translate_file"
            )
        return self


class DirectedRequest(KeyedRequest):
    source: Code = Field(description="A code from /languages, or auto.", examples=["en"])
    target: Code = Field(examples=["de"])

    @model_validator(mode="before")
    @classmethod
    def _refuse_glossary(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("glossary") not in (None, "", {}, "{}"):
            raise ValueError("a glossary in the request is not supported. Start the server with --glossary")
        return values


class TranslateRequest(TextRequest, DirectedRequest):
    format: Annotated[Literal["text", "html"], BeforeValidator(lambda value: value or "text")] = "text"
    alternatives: Annotated[int, Field(ge=0, le=limits.MAX_ALTERNATIVES), BeforeValidator(lambda value: value or 0)] = (
        Field(0, description="The maximum number of other translations. HTML gets none.")
    )
    alignment: bool = Field(False, description="Whether to add word alignments. HTML gets none.")


class FileRequest(DirectedRequest):
    file: Annotated[
        UploadFile,
        BeforeValidator(lambda x: UploadFile(x.file, filename=x.filename) if isinstance(x, ParsedFile) else x),
    ]


class Detection(BaseModel):
    language: str
    confidence: float = Field(description="From 0 to 100.")


type WordAlignment = list[tuple[int, int]]


class TranslateResponse(BaseModel):
    """If q is a list, each field is a list with one item for each text."""

    translatedText: str | list[str]
    warnings: list[str] | list[list[str]]
    detectedLanguage: Detection | list[Detection] | None = Field(None, description="If source is auto.")
    alternatives: list[str] | list[list[str]] | None = None
    alignment: WordAlignment | list[WordAlignment] | None = Field(
        None, description="Pairs of indices into the whitespace-separated words of q and of translatedText."
    )


class FileResponse(BaseModel):
    translatedFileUrl: str = Field(description=f"Valid for one download, within {limits.DOWNLOAD_SECONDS} seconds.")
    warnings: list[str]


class Language(BaseModel):
    code: str
    name: str
    targets: list[str]


class ErrorResponse(BaseModel):
    error: str
