"""XLIFF 1.2 and 2.0: writes a <target> for each unit that needs one."""

import re
from collections.abc import Iterator
from copy import deepcopy

from lxml import etree

from transformer.documents.document import Document
from transformer.documents.inline import InlineCode, InlineItem
from transformer.documents.languages import DocumentLanguages
from transformer.documents.messages import Message
from transformer.documents.xml_tree import Element, get_local_name, get_namespace_prefix, parse_xml, serialize_xml
from transformer.text.spans import SpanRole

_XML_LANG, _XML_SPACE = (f"{{http://www.w3.org/XML/1998/namespace}}{name}" for name in ("lang", "space"))
_UNTRANSLATED_STATES = {"new", "needs-translation", "initial"}
_FINISHED_STATES = {"final", "signed-off", "reviewed"}
_CONTAINER_TAGS = {"g", "mrk", "pc"}
_OPENING_TAGS, _CLOSING_TAGS = {"bx", "bpt", "sc", "sm"}, {"ex", "ept", "ec", "em"}
_ANGULAR_TAG = re.compile(r"(START|CLOSE)_(\w+?)(?:_\d+)?")  # Angular exports each HTML tag as an <x/> with this id
_LINE_WRAP = re.compile(r"(?<![ \t\n])[ \t]*+\n[ \t\n]*+")


def _get_inherited(element: Element, attribute: str) -> str | None:
    return next(filter(None, (node.get(attribute) for node in (element, *element.iterancestors()))), None)


def _is_empty(element: Element | None) -> bool:
    return element is None or not (len(element) or (element.text or "").strip())


def _parse_inline(parent: Element, preserves_space: bool) -> Iterator[InlineItem]:
    """The value of a code is the element that it copies."""

    def normalize_space(text: str | None) -> str:
        return text or "" if preserves_space else _LINE_WRAP.sub(" ", text or "")

    yield normalize_space(parent.text)
    for element in parent:
        tag = get_local_name(element)
        is_protected = element.get("translate") == "no" or element.get("mtype") == "protected"
        is_fixed = element.get("canReorder", "yes") != "yes" or element.get("mtype") == "seg"
        is_line_break = element.get("ctype") in ("lb", "pb") or element.get("subType") in ("xlf:lb", "xlf:pb")
        role = SpanRole.BREAK if is_fixed or is_line_break or tag == "it" else SpanRole.MARKUP
        pair_id = element.get("startRef") or element.get("rid") or element.get("id") or ""
        if tag in _CONTAINER_TAGS and not is_protected:
            yield InlineCode(role, f"<{tag}>", element, opens=element)
            yield from _parse_inline(element, preserves_space)
            yield InlineCode(role, f"</{tag}>", element, closes=element)
        elif angular_tag := _ANGULAR_TAG.fullmatch(element.get("id", "") if tag == "x" else ""):
            yield InlineCode.for_tag(f"<{tag}/>", angular_tag[2], angular_tag[1] == "CLOSE", element)
        elif tag in _OPENING_TAGS:
            yield InlineCode(role, f"<{tag}>", element, opens=pair_id)
        elif tag in _CLOSING_TAGS:
            yield InlineCode(role, f"</{tag}>", element, closes=pair_id)
        else:
            yield InlineCode(SpanRole.WORD if tag and role is SpanRole.MARKUP else role, f"<{tag}/>", element)
        yield normalize_space(element.tail)


def _protect_marked_ranges(items: Iterator[InlineItem]) -> Iterator[InlineItem]:
    """Turn the text between <sm translate="no"/> and its <em/> into codes."""
    open_ids = set()
    for item in items:
        if isinstance(item, InlineCode):
            if item.opens is not None and item.value.get("translate") == "no":
                open_ids.add(item.opens)
            open_ids.discard(item.closes)
        yield InlineCode(SpanRole.WORD, item) if isinstance(item, str) and item and open_ids else item


def _write_inline(target: Element, items: list[InlineItem]) -> None:
    target.text, target[:] = None, []
    stack, previous = [target], None  # `previous` is the last child of the innermost open element
    texts: list[str] = []
    for item in [*items, None]:
        if isinstance(item, str) or (item and item.value is None):
            texts.append(item if isinstance(item, str) else item.text)
            continue
        if previous is None:
            stack[-1].text = "".join(texts) or None
        else:
            previous.tail = "".join(texts) or None
        texts = []
        if item is None:
            break
        element = item.value
        if item.opens is item.value:
            stack.append(etree.SubElement(stack[-1], element.tag, element.attrib))
            previous = None
        elif item.closes is item.value:
            previous = stack.pop()
        else:
            stack[-1].append(previous := deepcopy(element))


class XliffDocument(Document):
    def __init__(self, data: bytes, name: str, languages: DocumentLanguages) -> None:
        super().__init__(data, name, languages)
        self._root = root = parse_xml(data, name)
        if get_local_name(root) != "xliff":
            self.raise_error(f"line {root.sourceline}", f"expected <xliff>, found <{get_local_name(root)}>")
        self._prefix = get_namespace_prefix(root)
        self._is_version_2 = root.get("version", "").startswith("2") or "document:2" in self._prefix
        self._segments: list[tuple[Element, Message]] = []  # the element that the target follows
        if self._is_version_2:
            self._extract_scope(root, "segment", "srcLang", "trgLang")
        else:
            for file in root.iterchildren(f"{self._prefix}file"):
                self._extract_scope(file, "trans-unit", "source-language", "target-language")

    def _extract_scope(self, scope: Element, segment_tag: str, source_attribute: str, target_attribute: str) -> None:
        """`scope` is the element that declares the languages."""
        location, languages = f"line {scope.sourceline}", self.languages
        source_tag, target_tag = scope.get(source_attribute), scope.get(target_attribute, "")
        if source_tag and languages.is_other_source(source_tag):
            problem = f"{source_attribute} is {source_tag}, but the model translates from {languages.source_lang}"
            self.raise_error(location, problem)
        is_retargeted = not languages.is_target(target_tag)
        is_template = is_retargeted and languages.is_source(target_tag)
        for segment in scope.iter(f"{self._prefix}{segment_tag}"):
            source, target = segment.find(f"{self._prefix}source"), segment.find(f"{self._prefix}target")
            if source is None:
                self.raise_error(f"line {segment.sourceline}", f"<{segment_tag}> has no <source>")
            if _get_inherited(segment, "translate") == "no":
                continue
            state = (segment if self._is_version_2 or target is None else target).get("state")
            is_copy = target is not None and list(target.itertext()) == list(source.itertext())
            if _is_empty(target) or is_template or (is_retargeted and is_copy) or state in _UNTRANSLATED_STATES:
                if segment.get("approved") != "yes" and state not in _FINISHED_STATES:
                    segmented_source = segment.find(f"{self._prefix}seg-source")
                    self._add_segment(source if segmented_source is None else segmented_source)
            elif is_retargeted and target_tag:
                self.raise_error(location, languages.describe_target_mismatch(target_tag))
        if is_retargeted:
            scope.set(target_attribute, languages.target_tag)

    def _add_segment(self, source: Element) -> None:
        if not _is_empty(source):
            items = _protect_marked_ranges(_parse_inline(source, _get_inherited(source, _XML_SPACE) == "preserve"))
            self._segments.append((source, Message(self, items, f"line {source.sourceline}")))

    def _create_target(self, source: Element) -> Element:
        """Insert a <target> after `source`, with the same indentation."""
        target, previous = source.makeelement(f"{self._prefix}target"), source.getprevious()
        segment = next(source.iterancestors())
        segment.insert(segment.index(source) + 1, target)
        target.tail, source.tail = source.tail, segment.text if previous is None else previous.tail
        if self._is_version_2 and (space := source.get(_XML_SPACE)):
            target.set(_XML_SPACE, space)
        return target

    def serialize(self) -> bytes:
        for source, message in self._segments:
            segment = next(source.iterancestors())
            if (target := segment.find(f"{self._prefix}target")) is None:
                target = self._create_target(source)
            _write_inline(target, message.render_items())
            if target.get(_XML_LANG):
                language = _get_inherited(segment, "trgLang" if self._is_version_2 else "target-language")
                target.set(_XML_LANG, language or "")
            if self._is_version_2:  # "translated" precedes "reviewed" and "final"
                segment.attrib.update({"state": "translated", "subState": "mt:needs-review"})
            else:
                target.attrib.update({"state": "needs-review-translation", "state-qualifier": "mt-suggestion"})
        return serialize_xml(self._root)
