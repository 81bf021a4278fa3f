"""Normalizes the arguments of `evaluate` that hold one item or several, and checks their combination."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from transformer.errors import UserError
from transformer.evaluation.metrics import NamedLines
from transformer.translation.inputs import check_texts

type Text = str | os.PathLike[str] | Iterable[str]  # a file, or its lines
type Texts = Text | Iterable[Text] | Mapping[str, Text]


def name_items(items: Any, kind: str) -> list[tuple[str, Any]]:
    """(name, item) for one item, an iterable or a mapping from names. A path is its own name; others are numbered."""
    if isinstance(items, Mapping):
        return [(str(name), item) for name, item in items.items()]
    if isinstance(items, str | os.PathLike) or not isinstance(items, Iterable):
        items = [] if items is None else [items]
    return [
        (os.fspath(item) if isinstance(item, str | os.PathLike) else f"{kind} {number}", item)
        for number, item in enumerate(items, 1)
    ]


def resolve_text(text: Text, name: str) -> Path | NamedLines:
    if isinstance(text, str | os.PathLike):
        return Path(text).expanduser()
    return NamedLines(name, check_texts(text))


def resolve_texts(texts: Texts | None, kind: str) -> list[tuple[str, Path | NamedLines]]:
    """An iterable of strings is the lines of one text, so several files are given as Path objects."""
    if isinstance(texts, Iterable) and not isinstance(texts, str | Mapping):
        if hasattr(texts, "columns"):
            raise TypeError(f"{kind} is a {type(texts).__name__}: pass one of its columns, or a list of them")
        items: list[Any] = list(texts)
        is_one_text = bool(items) and isinstance(items[0], str)
        if is_one_text and all(isinstance(x, str | os.PathLike) and os.path.isfile(x) for x in items):  # noqa: PTH113
            raise UserError(
                f"{kind} is a list of strings, which is read as lines of text, but {items[0]!r} is a file. "
                "Pass files as pathlib.Path objects."
            )
        texts = {kind: items} if is_one_text else items
    return [(name, resolve_text(text, name)) for name, text in name_items(texts, kind)]


def check_combination(
    has_model: bool, has_corpus: bool, has_source: bool, has_reference: bool, has_hypothesis: bool, has_glossary: bool
) -> None:
    if has_corpus and (has_source or has_reference):
        raise UserError("--corpus gives the sources and the references, so omit --source and --reference.")
    if has_model:
        if has_source != has_reference:
            raise UserError(
                "Pass --source and --reference together, or omit both to use --corpus or the run's test set."
            )
    elif (has_source and not has_glossary) or not (has_hypothesis and (has_reference or has_corpus)):
        raise UserError("Pass a MODEL, or all of --hypothesis, --lang and either --reference or --corpus.")
    elif has_glossary and not (has_corpus or has_source):
        raise UserError("--glossary needs the source text to find its terms. Add --source, or use --corpus.")
