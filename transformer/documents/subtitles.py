"""SubRip and WebVTT. Only cue text is replaced: subtitle libraries drop settings, comments or styles when they save."""

import html
import re
from collections.abc import Iterator
from functools import partial

from transformer.documents.inline import InlineCode, InlineContent, InlineItem, replace_delimiters, split_at_matches
from transformer.documents.languages import DocumentLanguages
from transformer.documents.line_wrapping import get_display_width, wrap_lines
from transformer.documents.text_document import TextDocument
from transformer.text.spans import SpanRole

_MIN_LINE_WIDTH = 42  # a common maximum in subtitling guidelines; a cue with a longer line sets its own
_TIMESTAMP = r"(?:\d+:)?\d\d?:\d\d?(?:[,.]\d{1,3})?"
_TIMING = re.compile(rf"[ \t]*{_TIMESTAMP}[ \t]*-->[ \t]*{_TIMESTAMP}(?!\S)")
_LINE = re.compile("^.*", re.MULTILINE)
# A line of spaces separates blocks, except after a timing, where YouTube writes one as the first line of a cue.
_VTT_LINE = r"(?:(?=.*-->).++\n[ \t]++$|[ \t]*+.++)"
_VTT_BLOCK = re.compile(rf"^{_VTT_LINE}(?:\n{_VTT_LINE})*+", re.MULTILINE)
# A line break is kept before a new speaker, and between the lines of a song.
_TURN_BREAK = r"\n(?=(?:<[^<>\n]*+>| )*+(?:[-–—♪]|&gt;&gt;|>>|<v[ .]))"


class _SubtitleDocument(TextDocument):
    markup: re.Pattern[str]

    def unescape_text(self, text: str) -> str:
        return text

    def escape_text(self, text: str) -> str:
        return replace_delimiters(text)

    def check_timing(self, line: re.Match[str]) -> None:
        if not _TIMING.match(line[0]):
            problem = f"expected a timing such as 00:01:02.500 --> 00:01:04.000, found {line[0][:60]!r}"
            self.raise_error(self.get_location(line.start()), problem)

    def add_cue(self, lines: list[re.Match[str]]) -> None:
        if lines := [line for line in lines if line[0].strip()]:
            start, end = lines[0].start(), lines[-1].end()
            widths = [get_display_width(self.unescape_text(self.markup.sub("", line[0]))) for line in lines]
            render = partial(self._render_cue, len(lines), max(_MIN_LINE_WIDTH, *widths))
            self.translate_range(start, end, self._parse_cue(self.source[start:end]), render)

    def _parse_cue(self, text: str) -> Iterator[InlineItem]:
        for part in split_at_matches(text, self.markup):
            if isinstance(part, str):
                yield re.sub(r"[ \n\r]+", " ", self.unescape_text(part))
            elif part["name"] and part["name"].lower() not in ("br", "rt", "v"):
                yield InlineCode.for_tag(part[0], part["name"].lower(), part[0].startswith("</"))
            elif part[0][1:2].isdigit():  # the timestamp of a word
                yield InlineCode(SpanRole.MARKUP, part[0], is_ordered=True)
            else:
                yield InlineCode(SpanRole.BREAK, part[0])

    def _render_cue(self, line_count: int, width: int, content: InlineContent) -> str:
        text = "".join(
            self.escape_text(item) if isinstance(item, str) else item.text
            for item in wrap_lines(content.target, line_count, width)
        )
        # Anywhere in a cue, an arrow would start another cue, and so would a blank line.
        return "\n".join(line for line in text.replace("-->", "→").split("\n") if line.strip())


class SrtDocument(_SubtitleDocument):
    markup = re.compile(rf"</?(?P<name>[A-Za-z]++)[^<>\n]*+>|\{{[^{{}}\n]*+\}}|\\[Nn]|{_TURN_BREAK}")

    def __init__(self, data: bytes, name: str, languages: DocumentLanguages) -> None:
        super().__init__(data, name, languages)
        self._has_bom = data.startswith(b"\xef\xbb\xbf")
        lines = list(_LINE.finditer(self.source))
        cue: list[re.Match[str]] = []
        has_timing = False
        for index, line in enumerate(lines):
            following = lines[index + 1] if index + 1 < len(lines) else line
            is_number = line[0].strip(" \t\ufeff").isdigit()
            if is_number and (not cue or "-->" in following[0]) and not (index and "-->" in lines[index - 1][0]):
                self.check_timing(following)
            elif "-->" in line[0] or (line[0].strip() and not has_timing):
                self.check_timing(line)
                has_timing = True
            elif line[0].strip():
                cue.append(line)
                continue
            self.add_cue(cue)
            cue = []
        self.add_cue(cue)

    def serialize(self) -> bytes:
        """SubRip cannot declare its encoding, so players rely on a byte-order mark."""
        return b"\xef\xbb\xbf" * self._has_bom + super().serialize()


class VttDocument(_SubtitleDocument):
    markup = re.compile(rf"</?(?:(?P<name>[A-Za-z]++)|(?=\d))[^<>\n]*+>|{_TURN_BREAK}")

    def __init__(self, data: bytes, name: str, languages: DocumentLanguages) -> None:
        super().__init__(data, name, languages)
        if not re.match(r"WEBVTT(?!\S)", self.source):
            self.raise_error("line 1", "a WebVTT file must start with WEBVTT")
        for block in _VTT_BLOCK.finditer(self.source):
            lines = list(_LINE.finditer(self.source, *block.span()))
            timing_indices = [index for index, line in enumerate(lines) if "-->" in line[0]]
            if not block.start():
                self._set_language(block[0])
            elif re.match(r"(?:NOTE|STYLE|REGION)(?!\S)", block[0]) and not timing_indices:
                continue
            elif not timing_indices or timing_indices[0] > 1:
                self.check_timing(lines[0])
            for start, end in zip(timing_indices, [*timing_indices[1:], None], strict=False):
                self.check_timing(lines[start])
                self.add_cue(lines[start + 1 : end])

    def _set_language(self, header: str) -> None:
        if language := re.search(r"^Language: *(\S+)", header, re.MULTILINE):
            self.replace_range(*language.span(1), lambda: self.languages.target_tag)

    def unescape_text(self, text: str) -> str:
        return html.unescape(text)

    def escape_text(self, text: str) -> str:
        return html.escape(text, quote=False)
