"""Detect protected spans: text that bypasses the model and is copied to the output byte for byte."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

# Private-use characters that represent the protected spans of a sentence while it is translated.
FIRST_MARKER, MARKER_PATTERN = 0x100000, r"[\U00100000-\U0010ffff]"


class SpanRole(Enum):
    WORD = "word"  # functions as a word: a URL, an email address, a format specifier
    MARKUP = "mark"  # occurs between words: an inline tag, an emoji
    BREAK = "break"  # forces a segment boundary: a block-level tag, a table delimiter


@dataclass(frozen=True)
class Span:
    start: int
    end: int
    role: SpanRole
    pair: int | None = None  # equal for the opening and the closing MARKUP span of one element

    def shift_offsets(self, distance: int) -> "Span":
        return Span(self.start + distance, self.end + distance, self.role, self.pair)


# Matching must take linear time, which tests/text/test_complexity.py checks by fuzzing. Two rules ensure it:
# - A pattern that can fail after a long scan either stops at the next occurrence of its opening delimiter, or cannot
#   start inside a word. Otherwise the scan is repeated from each later start offset.
# - A repetition that can match the same text in several ways is atomic or possessive.
_ATTRIBUTES = r"""(?:\s(?:"[^"<]*+"|'[^'<]*+'|[^<>])*+|/)?"""
_BLOCK_TAGS = (
    "address|article|aside|blockquote|body|br|button|caption|d[dlt]|details|div|figcaption|figure|footer|form|h[1-6r]|"
    "head|header|html|label|legend|li|link|main|meta|nav|[ou]l|option|p|pre|section|select|summary|t[dhr]|table|tbody|"
    "textarea|tfoot|thead|title"
)
_ESCAPE_SEQUENCE = r"(?:\\[nrt])++"  # as in source code: a backslash and a letter
_BREAK_PATTERNS = [
    rf"(?i:<(?P<code>script|style){_ATTRIBUTES}>(?:(?!<(?P=code)).)*?</(?P=code)>)",
    rf"(?i:</?(?:{_BLOCK_TAGS}){_ATTRIBUTES}>|<!doctype[^<>]*+>|<\?[^<>]*+>)",
    r"(?<!\S)\|(?!\S)",  # Markdown table delimiter
    _ESCAPE_SEQUENCE,
]
_BBCODE_TAGS = "b|i|u|s|url|email|img|quote|code|color|size|font|center|spoiler"
_SYMBOL_PATTERNS = [
    r"\{%[^{}]*%\}",  # template statement
    r"\x1b\[[0-9;]*+[A-Za-z]",  # ANSI escape sequence
    r"(?:[\u2190-\u21ff\u2300-\u23ff\u25a0-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff][\ufe0f\u200d]*)+",  # emoji
]
_MARK_PATTERNS = [
    rf"</?[A-Za-z][\w:.-]*+{_ATTRIBUTES}>|</?\d+/?>|<!--[^<]*?-->|&nbsp;",
    r"!?\[(?=[^\[\]]*+\]\()|\]\((?:[^()\s]|\([^()\s]*+\))*+\)",  # Markdown link delimiters
    rf"(?i:\[/?(?:{_BBCODE_TAGS})(?:=[^\[\]]*+)?\])",
    r"(?<!\*)\*{1,3}+(?!\*)|(?<!_)_{1,2}+(?!_)|(?<!~)~~(?!~)",  # Markdown emphasis, if `_pair_tags` finds a partner
    *_SYMBOL_PATTERNS,
]

_URL_CHAR = r"[^\s<>\"()\[\]“”„«»—\u3000-\u303f\uff01-\uff20]"
_URL_ELEMENT = rf"{_URL_CHAR}|\({_URL_CHAR}*+\)|\[{_URL_CHAR}*+\]"
_URL_END = r"(?<![.,;:!?'’…])"
_URL_TAIL = rf"(?:{_URL_ELEMENT})*{_URL_END}"
_URL_PREFIX = r"(?<![A-Za-z0-9])(?:[A-Za-z][A-Za-z0-9+]{1,15}://|(?i:www)\.)(?=[\w/\[])"
_WORD_START = r"(?<![A-Za-z0-9_.%+-])"
_DOMAIN = (
    rf"{_WORD_START}(?:[A-Za-z0-9-]++\.)+"
    r"(?:(?:com|org|net|edu|gov|io|info|co\.uk|de|fr|eu|jp)(?![A-Za-z0-9])|[a-z]{2,6}(?=/\w))"
)
# Template fields: {name}, ${name}, {0:.2f}, {count, number}, {{ name }}. A phrase in braces does not match.
_FIELD_START = r"\{(?=\{| ?[^\s{}]*+ ?\}|\w+[,:!])"
# printf format specifiers. After a digit, % is a percent sign: "5%ige Lösung".
_FORMAT_SPECIFIER = r"(?<!\d)%(?:(?:\d+\$|\(\w+\))?[-+#0]?\d*+(?:\.\d+)?(?:hh?|ll?|z)?[sdiufFeEgGxXcpr@]|\d+)"
_PERCENT_VARIABLE = r"%[A-Z_]{2,}+%"
# HTML entities, except &nbsp; and the escaped quotes that pre-tokenized corpora contain as tokens.
_ENTITY = r"(?!&nbsp;|(?<!\S)&(?:apos;|quot;(?!\S)))&(?:[A-Za-z]\w{1,9}|#x?[0-9A-Fa-f]{1,7});"
_NAME_CHAR = r"[A-Za-zÀ-ɏ0-9_-]"
_NAME_START = r"(?<![A-Za-zÀ-ɏ0-9_./\\-])"
_FILE_NAME = rf"\.?{_NAME_CHAR}++(?:\.{_NAME_CHAR}++)*+"
_FILE_EXTENSION = r"[a-z][a-z0-9]{1,9}+(?![A-Za-zÀ-ɏ0-9_])"
_AFTER_DELIMITER = r"""(?<![^\s(\[>="'“„‘«*\u3000-\u9fff])"""
_PATH_PATTERNS = [
    rf"{_AFTER_DELIMITER}(?:~|\.\.?)?(?!/\d)(?:/{_FILE_NAME})++(?:/(?:\*\.\w++)?)?",
    # On Windows, a directory name can contain spaces.
    rf"{_NAME_START}(?:[A-Za-z]:|\\|%\w++%)(?:\\[\w.()-]++(?: [\w.()-]++){{0,3}}+(?=\\))*+\\(?:{_FILE_NAME})?",
    rf"{_NAME_START}(?:{_FILE_NAME}[/\\])*+(?:{_NAME_CHAR}++\.(?={_NAME_CHAR}))++{_FILE_EXTENSION}",
    rf"{_NAME_START}(?:{_FILE_NAME}/){{2,}}+(?:{_FILE_NAME})?",  # "and/or" has only one slash
    rf"{_AFTER_DELIMITER}\*?\.{_FILE_EXTENSION}",
]
_IDENTIFIER_PATTERNS = [
    rf"{_NAME_START}(?:__[a-z]++__|_*+[A-Za-z0-9]++(?:(?:_++[A-Za-z0-9]++)++(?:\(\))?|\(\)))",  # snake_case, call()
    rf"{_AFTER_DELIMITER}--[a-z]++(?:-[a-z]++)*+(?!-)",  # command-line option
    rf"(?<![\w@])@[A-Za-z_]{_NAME_CHAR}*+(?:@?{_FILE_NAME})?",  # mention
    r"(?<![\w&#])#[^\W\d]\w*+#?",  # hashtag
    rf"{_AFTER_DELIMITER}(?<!>):[a-z_][a-z0-9_]++:?",  # :name, and emoji shortcodes
]
_WORD_PATTERNS = [
    rf"{_WORD_START}(?:mailto:)?[A-Za-zÀ-ɏ0-9_.%+'-]{{1,64}}+@[A-Za-zÀ-ɏ0-9-]++(?:\.[A-Za-zÀ-ɏ0-9-]++)+",
    rf"{_URL_PREFIX}{_URL_TAIL}",
    rf"{_DOMAIN}(?:/{_URL_TAIL})?",
    rf"[$%#]?{_FIELD_START}(?:[^{{}}]|\{{[^{{}}]*+\}})*+\}}",
    *_PATH_PATTERNS,
    _PERCENT_VARIABLE,
    _FORMAT_SPECIFIER,
    r"%%|<%(?:[^%<]|%(?!>))*+%>",
    r"(?<!\w)\$[A-Za-z_][A-Za-z0-9_]++\$?",
    r"`[^`\s][^`]*+`(?!\w)",
    *_IDENTIFIER_PATTERNS,
    MARKER_PATTERN,
]


def _build_sequence_pattern(patterns: list[str]) -> str:
    """Match adjacent matches of `patterns`, with their separators and suffix, as one span: %d/%d, {name}.txt

    The group is atomic. A URL can contain further matches, so a missing closing bracket would otherwise cause
    backtracking through every partition of the URL, in exponential time.
    """
    return rf"(?>(?:(?:{'|'.join(patterns)})(?:[-/:._](?=[%{{$]))?)+(?:%+|\.[a-z]{{2,4}}\b)?)"


_WORD_SEQUENCE = _build_sequence_pattern([*_WORD_PATTERNS, r"<code>[^<]*+</code>", _ENTITY])
# Brackets delimit their content, so they also enclose a form of which _WORD_SEQUENCE matches only a prefix: a URL that
# contains a field with spaces or ends with an entity.
_URL_FIELD = rf"{_FIELD_START}(?:\{{[^{{}}()<>]*+\}}|[^{{}}()<>]*+)\}}"
_TEMPLATE_URL = (
    rf"(?:{_ENTITY})?(?>{_URL_PREFIX}|{_DOMAIN}/)"
    rf"(?:{_URL_FIELD}|(?!{_ENTITY}[)>])(?:{_URL_ELEMENT}))*+(?:{_ENTITY}|{_URL_END})"
)
_BRACKET_CONTENT = rf"(?:{_WORD_SEQUENCE}|{_TEMPLATE_URL})"
# An XML name can look like an identifier, so angle brackets enclose only URLs, addresses and variables.
_SPAN_IN_MARKUP = (
    rf"(?P<break>{'|'.join(_BREAK_PATTERNS)})"
    rf"|(?P<word>\({_BRACKET_CONTENT}\)|<(?!/|[\w.-]++/?>){_BRACKET_CONTENT}>|{_WORD_SEQUENCE})"
    rf"|(?P<mark>{'|'.join(_MARK_PATTERNS)})"
)
_SPAN_IN_PLAIN_TEXT = (
    rf"(?P<break>{_ESCAPE_SEQUENCE})"
    rf"|(?P<word>{_build_sequence_pattern(_WORD_PATTERNS)})"
    rf"|(?P<mark>{'|'.join(_SYMBOL_PATTERNS)})"
)
_SPAN_PREFILTER = re.compile(r"[<|{%$&`@\[\]/\\#*_~\u2190-\u2bff\U0001f000-\U0010ffff]|\.\w|:[a-z_]|--\w|\(\)")

_TAG_NAME = re.compile(r"[<\[](/?)([\w:.-]+)")
_UNTRANSLATED_ELEMENT = re.compile(
    r"""<(?:code|kbd|samp|codeph|filepath)[\s>]|\[(?:code|img)\]|.*?(?:\stranslate=["']?no\b|\bnotranslate\b)""",
    re.IGNORECASE,
)
_EMPHASIS_CHARACTERS = "*_~"


def _classify_tag(text: str, span: Span) -> tuple[str, bool, bool]:
    """Return the name that the span shares with its partner, whether it can open an element, and can close one."""
    tag = text[span.start : span.end]
    if span.role is SpanRole.WORD:
        return "", False, False
    if tag[0] in _EMPHASIS_CHARACTERS:
        before, after = text[max(0, span.start - 1) : span.start], text[span.end : span.end + 1]
        return tag, bool(after.strip()) and not before.isalnum(), bool(before.strip()) and not after.isalnum()
    if tag in ("[", "![") or tag.startswith("]("):
        return "[", tag[0] != "]", tag[0] == "]"
    if (match := _TAG_NAME.match(tag)) and not tag.endswith("/>"):
        return tag[0] + match[2].lower(), not match[1], bool(match[1])
    return "", False, False


def _pair_tags(text: str, spans: list[Span]) -> dict[int, int]:
    """Return the index of the closing span of each opening span. The pairs are properly nested."""
    stack: list[tuple[str, int]] = []
    open_counts: Counter[str] = Counter()
    closing_indices = {}
    for index, span in enumerate(spans):
        name, can_open, can_close = _classify_tag(text, span)
        if can_close and open_counts[name]:
            open_name = None
            while open_name != name:  # the elements in between are void or unclosed
                open_name, opening_index = stack.pop()
                open_counts[open_name] -= 1
            closing_indices[opening_index] = index
        elif can_open:
            stack.append((name, index))
            open_counts[name] += 1
    return closing_indices


def _resolve_elements(text: str, spans: list[Span]) -> Iterator[Span]:
    """Set `pair`, merge each element that must not be translated into one span, and drop unpaired emphasis."""
    closing_indices = _pair_tags(text, spans)
    pairs = {index: opening for opening, closing in closing_indices.items() for index in (opening, closing)}
    merged_end = 0
    for index, span in enumerate(spans):
        if span.start < merged_end:
            continue
        if index in closing_indices and _UNTRANSLATED_ELEMENT.match(text, span.start, span.end):
            merged_end = spans[closing_indices[index]].end
            yield Span(span.start, merged_end, SpanRole.WORD if span.role is SpanRole.MARKUP else span.role)
        elif span.role is not SpanRole.MARKUP:
            yield span
        elif index in pairs or text[span.start] not in _EMPHASIS_CHARACTERS:
            yield replace(span, pair=pairs.get(index))


def find_spans(text: str, has_markup: bool = True) -> list[Span]:
    """Unless `has_markup`, text that looks like a tag, an entity or Markdown is ordinary text."""
    if not _SPAN_PREFILTER.search(text):  # fast path for most lines, many times faster than the full pattern
        return []
    matches = re.finditer(_SPAN_IN_MARKUP if has_markup else _SPAN_IN_PLAIN_TEXT, text)  # compiled on first use
    return list(_resolve_elements(text, [Span(*match.span(), SpanRole(match.lastgroup)) for match in matches]))


def overwrite_spans(text: str, spans: Sequence[Span], characters: Mapping[SpanRole, str]) -> str:
    """Replace each character of each span with the character for its role."""
    pieces, cursor = [], 0
    for span in spans:
        pieces += [text[cursor : span.start], characters[span.role] * (span.end - span.start)]
        cursor = span.end
    return "".join(pieces) + text[cursor:]
