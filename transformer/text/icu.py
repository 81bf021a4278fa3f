"""Finds the syntax of ICU MessageFormat's plural and select arguments, so that each branch is translated."""

import re

from transformer.text.spans import Span, SpanRole

_SELECTOR = r"\s*+(?:offset:\s*+\d++\s*+)?=?[\w-]++\s*+\{"
_ARGUMENT_START = re.compile(rf"\{{\s*+[\w.]++\s*+,\s*+(plural|selectordinal|select)\s*+,{_SELECTOR}")
_NEXT_BRANCH, _ARGUMENT_END = re.compile(rf"\}}{_SELECTOR}"), re.compile(r"\}\s*+\}")
_SIMPLE_ARGUMENT = re.compile(r"\{[^{}]*+\}")
_SYNTAX = re.compile(r"[{}#]|'[{}][^']{0,100}+'")  # the last is a quoted literal


def find_icu_spans(text: str) -> list[Span]:
    """BREAK spans for the syntax between branches, and WORD spans for the arguments in them. Empty unless valid."""
    if "{" not in text or not _ARGUMENT_START.search(text):
        return []
    spans, cursor = [], 0
    stack: list[bool] = []  # for each enclosing argument, whether `#` is the number inside it
    while syntax := _SYNTAX.search(text, cursor):
        start, role = syntax.start(), SpanRole.BREAK
        if match := _ARGUMENT_START.match(text, start):
            stack.append(match[1] != "select" or any(stack[-1:]))
        elif stack and (match := _ARGUMENT_END.match(text, start)):
            stack.pop()
        elif not (stack and (match := _NEXT_BRANCH.match(text, start))):
            match, role = _SIMPLE_ARGUMENT.match(text, start) or syntax, SpanRole.WORD
        if match[0] in ("{", "}"):
            return []
        cursor = match.end()
        if stack or role is SpanRole.BREAK:
            spans += [Span(start, cursor, role)] if match[0] != "#" or stack[-1] else []
    return [] if stack else spans
