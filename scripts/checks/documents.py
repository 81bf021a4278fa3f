"""Translate files with a model, and validate each result with a tool that the adapters do not use.

    python scripts/checks/documents.py MODEL OUTPUT_DIRECTORY FILE... [--xliff-schemas DIRECTORY]

It requires the dev extra, and on PATH: msgfmt for PO, xmllint for XLIFF, ffprobe for subtitles, soffice for DOCX. The
schema directory holds OASIS's xliff-core-1.2-strict.xsd and xliff-core-2.0.xsd, with xml.xsd for them to import.
"""

import argparse
import json
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docx
import html5lib
from icu4py.messageformat import MessageFormat
from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.front_matter import front_matter_plugin

from transformer import Translator
from transformer.documents.formats import select_format
from transformer.translation.documents import translate_document

TRANSLATED_ATTRIBUTES = {"alt", "title", "placeholder", "aria-label", "content", "label", "value", "lang", "xml:lang"}


def run_tool(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise ValueError(result.stderr[:1000])
    return result.stdout


def find_schema_errors(path: Path, schema_directory: Path) -> Counter[str]:
    version = "2.0" if b"xliff:document:2.0" in path.read_bytes() else "1.2-strict"
    command = ["xmllint", "--noout", "--nonet", "--schema", schema_directory / f"xliff-core-{version}.xsd", path]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode not in (0, 3):  # 3 is a validation error
        raise ValueError(result.stderr[:1000])
    return Counter(re.findall("validity error : (.*)", result.stderr))


def walk_json(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk_json(item, (*path, key))
    elif isinstance(value, str):
        try:
            MessageFormat(value, "en")
        except ValueError:
            yield path, "not ICU"
        yield (
            path,
            tuple(sorted(re.findall(r"\{\w+(?:\}|,)|</?\w+>", re.sub(r"(?:=\d+|\bone|\bother) *\{", "", value)))),
        )
    else:
        yield path, value


def walk_markdown(tokens: list[Token]) -> Iterator[tuple[Any, ...]]:
    for token in tokens:
        if token.type.startswith("html"):
            yield from ((tag,) for tag in re.findall(r"</?\w+", token.content))
        elif token.type not in ("text", "text_special", "softbreak"):
            yield token.type, str(token.attrs), "" if token.type in ("inline", "image") else token.content
        yield from walk_markdown(token.children or [])


def walk_html(path: Path) -> Iterator[tuple[Any, ...]]:
    for parent in html5lib.parse(path.read_bytes(), namespaceHTMLElements=False).iter():
        for element in parent:
            attributes = [item for item in element.items() if item[0] not in TRANSLATED_ATTRIBUTES]
            code = "".join(element.itertext()) if element.tag in ("code", "pre", "script", "style") else ""
            yield parent.tag, element.tag, code, *attributes


def describe_structure(path: Path, format: str) -> Counter[Any]:
    """Whatever must be equal before and after translation."""
    match format:
        case "json":
            return Counter(enumerate(walk_json(json.loads(path.read_bytes()))))
        case "markdown":
            parser = MarkdownIt("commonmark").enable(["table", "strikethrough"]).use(front_matter_plugin)
            return Counter(walk_markdown(parser.parse(path.read_text("utf-8-sig"))))
        case "html":
            return Counter(walk_html(path))
        case "srt" | "vtt":
            return Counter(run_tool("ffprobe", "-show_entries", "packet=pts,duration", "-of", "csv", path).split())
        case "docx":
            elements = docx.Document(str(path)).element.iter("{*}p", "{*}tc", "{*}hyperlink", "{*}drawing")
            return Counter(element.tag for element in elements)
    return Counter()


def validate_output(source: Path, output: Path, schema_directory: Path) -> None:
    format = select_format(source)
    if format == "po":  # without --use-fuzzy, msgfmt would skip every entry that was filled
        run_tool("msgfmt", "--check", "--use-fuzzy", "--output-file", output.with_suffix(".mo"), output)
    elif format == "xliff":
        # Xcode adds attributes of its own, so its exports are not valid to begin with.
        if errors := find_schema_errors(output, schema_directory) - find_schema_errors(source, schema_directory):
            raise ValueError(list(errors)[:3])
    elif format == "docx":
        output.with_suffix(".pdf").unlink(missing_ok=True)
        run_tool("soffice", "--headless", "--convert-to", "pdf", "--outdir", output.parent, output)
        if not output.with_suffix(".pdf").exists():
            raise ValueError("LibreOffice cannot open it")
    expected, actual = describe_structure(source, format), describe_structure(output, format)
    if actual != expected:
        raise ValueError(f"lost {list(expected - actual)[:3]}, added {list(actual - expected)[:3]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--xliff-schemas", type=Path, default=Path())
    arguments = parser.parse_args()
    translator, failure_count = Translator.load(arguments.model), 0
    translator.quiet = True
    arguments.output_directory.mkdir(exist_ok=True)
    for source in arguments.files:
        output = arguments.output_directory / source.name
        warnings = translate_document(translator, source, output)
        try:
            validate_output(source, output, arguments.xliff_schemas)
            print(f"{source.name}: valid, {len(warnings)} warnings")
        except ValueError as error:
            print(f"{source.name}: INVALID: {error}")
            failure_count += 1
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main()
