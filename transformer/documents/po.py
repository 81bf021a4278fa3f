"""gettext catalogs and templates. polib parses them; only empty entries and header fields are rewritten."""

import codecs
import gettext
import re
from functools import cached_property, partial

import polib
from babel.messages.plurals import get_plural

from transformer.documents.languages import DocumentLanguages
from transformer.documents.messages import Message
from transformer.documents.text_document import TextDocument

_MAX_PLURAL_FORMS = 10
_VALID_LINE = re.compile(r'\s*+(?:#.*|(?:msg(?:ctxt|id|id_plural|str(?:\[\d\])?)\s*+)?"(?:[^"\\]++|\\.)*+"\s*+)?')
_HEADER_START = re.compile(r'^(?P<fuzzy>#, *fuzzy *\n)?[ \t]*+msgid\s*+""\s*+(?=msgstr)', re.MULTILINE)
_MSGID_WITHOUT_MSGSTR = re.compile(r'^[ \t]*+msgid\b.*+(?:\n\s*+(?:msgid_plural|").*+)*+(?!\s*+msgstr)', re.MULTILINE)
_FLAGS_OR_KEYWORD = re.compile(r"^[ \t]*+(?:(?P<flags>#,.*)|#\||msg)", re.MULTILINE)
_MSGSTR = re.compile(r'^[ \t]*+msgstr.*(?:\n\s*+(?:msgstr|").*)*+', re.MULTILINE)
_ESCAPES = re.compile(r"((?:\\(?:[0-3]?[0-7]{1,2}|x[0-9A-Fa-f]{2}|a))++)|\\.")
_PRINTF_FLAG = re.compile("(?:awk|boost|c|elisp|go|java-printf|javascript|lua|objc|perl|php|python|ruby|tcl)-format")
_PLURAL_FORMS = re.compile(r"nplurals\s*=\s*(\d{1,2})\s*;\s*plural\s*=([^;]+)")


def _adapt_line(line: str) -> str:
    """Rewrite valid syntax that polib misreads: some comments, numeric escapes and Unicode line separators."""

    def decode_escapes(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        return polib.escape(codecs.decode(match[1], "unicode_escape").encode("latin-1").decode(errors="replace"))

    if line.lstrip().startswith("#") and not line.lstrip().startswith("#~"):
        line = line.replace("#,", "#, ") if line.lstrip().startswith("#,") else "# comment"
    line = re.sub(r'^(\s*msg\w+)"', r'\1 "', _ESCAPES.sub(decode_escapes, line))
    return " ".join(line.splitlines())


def _format_field(keyword: str, text: str) -> str:
    lines = re.findall(".*\n|.+", text)
    return f"{keyword} " + "\n".join(f'"{polib.escape(line)}"' for line in (["", *lines] if lines[1:] else [text]))


def _render_msgstr(messages: dict[str, Message]) -> str:
    return "\n".join(_format_field(keyword, message.render_text()) for keyword, message in messages.items())


class PoDocument(TextDocument):
    def __init__(self, data: bytes, name: str, languages: DocumentLanguages) -> None:
        super().__init__(data, name, languages)
        catalog = self._parse_catalog()
        self._header = dict(catalog.metadata)
        entries = [entry for entry in catalog if not entry.obsolete]
        empty_entries = [entry for entry in entries if not (entry.msgstr or any(entry.msgstr_plural.values()))]
        self._set_language(has_translations=len(empty_entries) < len(entries))
        if self._header != catalog.metadata:
            self._write_header()
        for entry in empty_entries:
            self._add_entry(entry)

    def _parse_catalog(self) -> polib.POFile:
        lines = self.source.split("\n")
        for number, line in enumerate(lines, 1):
            if not _VALID_LINE.fullmatch(line):  # polib accepts an unterminated string, and drops a character
                self.raise_error(f"line {number}", f"expected a comment or a quoted string, found {line[:60]!r}")
        if entry := _MSGID_WITHOUT_MSGSTR.search(self.source):  # polib would merge it with the next entry
            self.raise_error(self.get_location(entry.start()), "the entry has no msgstr")
        try:
            return polib.pofile("\n".join(map(_adapt_line, lines)) + "\n\n", encoding="utf-8")
        except OSError as error:
            location = re.search(r"line \d+", str(error))
            self.raise_error(location[0] if location else "line 1", "the keywords of an entry are out of order")

    def _set_language(self, has_translations: bool) -> None:
        header, languages = self._header, self.languages
        language = header.get("Language", "")
        if not languages.is_target(language):
            if language and has_translations:
                self.raise_error("header", languages.describe_target_mismatch(language))
            header["Language"] = languages.target_tag.replace("-", "_")
            if not has_translations:
                header.pop("Plural-Forms", None)
        if not _PLURAL_FORMS.search(header.get("Plural-Forms", "")) and languages.target_locale:
            header["Plural-Forms"] = get_plural(languages.target_locale).plural_forms
        if "charset=utf-8" not in header.get("Content-Type", "").lower():
            header["Content-Type"] = "text/plain; charset=UTF-8"
        # msgfmt warns about a template's placeholders. These are the values that msginit --no-translator writes.
        for field, placeholder, value in [
            ("PO-Revision-Date", "YEAR-MO-DA", header.get("POT-Creation-Date")),
            ("Last-Translator", "FULL NAME", "Automatically generated"),
            ("Language-Team", "LANGUAGE", "none"),
        ]:
            if value and header.get(field, "").startswith(placeholder):
                header[field] = value

    def _write_header(self) -> None:
        msgstr = _format_field("msgstr", "".join(f"{field}: {value}\n" for field, value in self._header.items()))
        if header_start := _HEADER_START.search(self.source):
            self.replace_range(*self._find_msgstr(header_start.start()), lambda: msgstr)
            if header_start["fuzzy"]:
                self.replace_range(*header_start.span("fuzzy"), lambda: "")
        else:
            self.replace_range(0, 0, lambda: f'msgid ""\n{msgstr}\n\n')

    def _find_msgstr(self, offset: int) -> tuple[int, int]:
        return next(_MSGSTR.finditer(self.source, offset)).span()

    @cached_property
    def _counts_by_plural_form(self) -> list[list[int]]:
        """For each plural form, the numbers below 200 that select it."""
        rule = _PLURAL_FORMS.search(self._header.get("Plural-Forms", ""))
        try:
            if not rule or not 0 < int(rule[1]) <= _MAX_PLURAL_FORMS:
                raise ValueError(f"expected nplurals from 1 to {_MAX_PLURAL_FORMS}, and a plural expression")
            forms = list(map(gettext.c2py(rule[2].strip()), range(200)))
        except (ValueError, ZeroDivisionError) as error:
            self.raise_error("header", f"Plural-Forms is missing or invalid ({error})")
        return [[count for count, form in enumerate(forms) if form == index] for index in range(int(rule[1]))]

    def _select_plural_sources(self, entry: polib.POEntry) -> dict[str, str]:
        """A form that also covers 21, as in Russian, can be translated from "%d file", but not from "One file"."""
        shows_count = all(entry.msgid.count(mark) >= entry.msgid_plural.count(mark) for mark in "%{")
        has_singular = len(self._counts_by_plural_form) > 1
        return {
            f"msgstr[{index}]": entry.msgid
            if has_singular and 1 in counts and (shows_count or max(counts) == 1)
            else entry.msgid_plural
            for index, counts in enumerate(self._counts_by_plural_form)
        }

    def _add_entry(self, entry: polib.POEntry) -> None:
        if not entry.msgid:
            return
        offset = self.line_starts[max(entry.linenum or 1, 1) - 1]
        start, end = self._find_msgstr(offset)
        is_printf = any(map(_PRINTF_FLAG.fullmatch, entry.flags))
        sources = self._select_plural_sources(entry) if entry.msgid_plural else {"msgstr": entry.msgid}
        location = self.get_location(start)
        messages = {text: Message(self, [text], location, is_printf) for text in dict.fromkeys(sources.values())}
        fields = {keyword: messages[text] for keyword, text in sources.items()}
        self.replace_range(start, end, partial(_render_msgstr, fields))
        if not entry.fuzzy and (match := _FLAGS_OR_KEYWORD.search(self.source, offset)):
            if match["flags"]:
                self.replace_range(*match.span("flags"), lambda: "#, " + ", ".join(["fuzzy", *entry.flags]))
            else:
                self.replace_range(match.start(), match.start(), lambda: "#, fuzzy\n")
