"""Renders translated inline content as Markdown that parses to the same text and elements."""

import re
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from transformer.documents.inline import InlineCode, InlineItem, split_at_matches
from transformer.documents.markdown_events import EMPHASIS_TAGS, parse_events
from transformer.text.units import merge_text

# A backslash would corrupt these for other tools, so they stay unescaped if the source has them unescaped: bare URLs,
# template fields, brackets that are no link, and pipes outside a table.
VERBATIM_TEXT = re.compile(
    r"(?:https?://|www\.)[^\s<]*[^\s<.,;:!?)\\]|\{\{[^{}]*+\}\}|\{[^{}]*+\}|\[\[[^\[\]]*+\]\]|\[[^\[\]]*+\]|\|"
)
_SPECIAL_CHARACTER = re.compile(r"[\\`*\[\]<{~]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w*+(?:;|$))")
_BLOCK_MARKER = re.compile(r"\d{1,9}(?=[.)](?:\s|$))|(?=[>#+=:-])")  # ends where the backslash belongs
_CONTINUATION = re.compile(r"\n[ \t>]*")


@dataclass(frozen=True)
class MarkdownCode:
    """The value of an InlineCode. Its range of the source is written, and then `suffix`."""

    kind: str  # that of its MarkdownEvent
    start: int
    end: int
    suffix: str = ""


def _is_emphasis(item: InlineItem) -> bool:
    return isinstance(item, InlineCode) and item.value.kind in EMPHASIS_TAGS


def _separate_code_spans(items: Sequence[InlineItem]) -> Iterator[InlineItem]:
    """The delimiters of adjacent code spans, or of adjacent math, would merge."""
    for previous, item in pairwise(["", *items]):
        if isinstance(previous, InlineCode) and isinstance(item, InlineCode):
            yield " " if previous.text[-1] + item.text[0] in ("``", "$$") else ""
        yield item


def _fit_delimiters(items: Sequence[InlineItem], moves_punctuation: bool, adds_spaces: bool) -> list[InlineItem]:
    """An emphasis delimiter must touch its text, and must not have punctuation inside it and a letter outside it."""
    result = list(items)
    for step in (1, -1):  # opening delimiters from the left, then closing delimiters from the right
        fitted: list[InlineItem] = []
        delimiters: list[InlineItem] = []
        for item in result[::step]:
            if isinstance(item, InlineCode) and _is_emphasis(item) and (item.opens is not None) == (step == 1):
                delimiters.append(item)
                continue
            if isinstance(item, str) and delimiters:
                text = item[::step]
                first_character = (moves_punctuation and re.search(r"[^\W_]", text)) or re.search(r"\S", text)
                offset = first_character.start() if first_character else len(text)
                fitted += [text[:offset][::step]] if offset else []
                item = text[offset:][::step]
            if item and delimiters and adds_spaces and fitted:
                outer = fitted[-1]
                if outer[::step][-1].isalnum() if isinstance(outer, str) else _is_emphasis(outer):
                    fitted.append(" ")
            if item:
                fitted += [*delimiters, item]
                delimiters = []
        result = merge_text([*fitted, *delimiters][::step])
    return result


def _escape_text(items: Sequence[InlineItem], verbatim_texts: Container[str]) -> list[InlineItem]:
    has_math_delimiters = sum((item if isinstance(item, str) else item.text).count("$") for item in items) > 1
    escaped = list(items)
    for index, item in enumerate(items):
        if not isinstance(item, str):
            continue
        parts = []
        for part in split_at_matches(item, VERBATIM_TEXT):
            text = part if isinstance(part, str) else part[0]
            if text not in verbatim_texts:
                text = _SPECIAL_CHARACTER.sub(r"\\\g<0>", text).replace("|", "&#124;")
                text = text.replace("$", "\\$") if has_math_delimiters else text
            parts.append(text)
        text = "".join(parts).replace("](", "]\\(").replace("]:", "]\\:")
        previous = items[index - 1] if index else None
        if not isinstance(previous, InlineCode) or previous.value.kind == "HardBreak":
            text = text.lstrip(" \t")
            if marker := _BLOCK_MARKER.match(text):
                text = f"{marker[0]}\\{text[marker.end() :]}"
        elif (previous.text + previous.value.suffix).endswith("]") and text.startswith(("(", ":")):
            text = f"\\{text}"
        following = items[index + 1] if index + 1 < len(items) else None
        if not isinstance(following, InlineCode):
            text = re.sub(r"#(?<=\s#)#*+\s*+$", r"\\\g<0>", text)  # it would close a heading
        elif following.text.startswith("[") and text.endswith("!"):
            text = f"{text[:-1]}\\!"
        escaped[index] = text
    return escaped


def _has_intact_emphasis(items: Sequence[InlineItem]) -> bool:
    """Parse `items`, because whether a delimiter takes effect depends on the characters around it."""
    codes = [item for item in items if isinstance(item, InlineCode)]
    expected = [(code.value.kind, -1 if code.opens is None else 1) for code in codes if _is_emphasis(code)]
    texts = []
    for item in items:
        if isinstance(item, str):
            texts.append(item)
        elif item.value.kind == "Link" and item.closes is not None:
            texts.append("](url)")  # a reference would have no definition here
        else:
            texts.append(_CONTINUATION.sub("\n", item.text))
    events = parse_events("".join(texts))
    return [(event.kind, event.nesting) for event in events if event.kind in EMPHASIS_TAGS] == expected


def _replace_delimiters(items: Sequence[InlineItem], get_text: Callable[[InlineCode], str]) -> list[InlineItem]:
    return [
        replace(item, text=get_text(item)) if isinstance(item, InlineCode) and _is_emphasis(item) else item
        for item in items
    ]


def _escape_items(items: Sequence[InlineItem], verbatim_texts: Container[str]) -> list[InlineItem]:
    """If emphasis would not take effect as it is, try asterisks, then spaces around them, then HTML tags."""
    escaped = _escape_text(_fit_delimiters(items, moves_punctuation=False, adds_spaces=False), verbatim_texts)
    if _has_intact_emphasis(escaped):
        return escaped
    for adds_spaces in (False, True):
        fitted = _fit_delimiters(items, moves_punctuation=True, adds_spaces=adds_spaces)
        escaped = _replace_delimiters(_escape_text(fitted, ()), lambda code: code.text.replace("_", "*"))
        if _has_intact_emphasis(escaped):
            return escaped
    return _replace_delimiters(
        _escape_text(items, ()), lambda code: f"<{'/' * (code.opens is None)}{EMPHASIS_TAGS[code.value.kind]}>"
    )


def render_markdown(
    items: Sequence[InlineItem], verbatim_texts: Container[str], render_range: Callable[[int, int], str]
) -> str:
    def render_item(item: InlineItem) -> str:
        if isinstance(item, str):
            return item
        return item.text if _is_emphasis(item) else render_range(item.value.start, item.value.end) + item.value.suffix

    return "".join(map(render_item, _escape_items(merge_text(_separate_code_spans(items)), verbatim_texts)))
