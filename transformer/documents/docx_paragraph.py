"""Converts a WordprocessingML paragraph to inline content, and back.

Word splits text into runs at arbitrary offsets. Runs with equal formatting are merged, the formatting that covers most
characters is the default, and any other becomes a pair of codes.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from lxml import etree

from transformer.documents.inline import InlineCode, InlineItem
from transformer.documents.xml_tree import Element, get_local_name, get_namespace_prefix
from transformer.text.spans import SpanRole

_XML_SPACE = "{http://www.w3.org/XML/1998/namespace}space"
_CONTAINER_TAGS = {"hyperlink", "ins", "moveTo", "smartTag", "customXml", "dir", "bdo", "sdt"}
# Content controls whose text Word generates
_DATA_CONTROL_TAGS = {"checkbox", "citation", "comboBox", "dataBinding", "date", "dropDownList"}
_PROPERTY_TAGS = {"pPr", "rPr", "sdtPr", "sdtEndPr", "smartTagPr", "customXmlPr"}
_HINT_TAGS = {"proofErr", "lastRenderedPageBreak", "softHyphen"}  # they apply only to the source text
_INVISIBLE_PROPERTIES = {"lang", "noProof"}
_BREAK_TAGS = {"br", "cr", "tab", "ptab", "fldChar", "instrText", "oMathPara", "footnoteRef", "endnoteRef"}
_WORD_TAGS = {"sym", "fldSimple", "oMath", "object", "ruby", "pgNum"}


class _Node(NamedTuple):
    """A child of a run, or a child of a paragraph or container that is no run."""

    element: Element
    run: Element | None


@dataclass(frozen=True)
class _CodeValue:
    nodes: Sequence[_Node] = ()  # written where the code is
    container: Element | None = None  # the element that the pair encloses its text in
    properties: Element | None = None  # the rPr of the text that an opening code starts


def _get_properties(run: Element | None) -> Element | None:
    return run[0] if run is not None and len(run) and get_local_name(run[0]) == "rPr" else None


def _get_format_key(run: Element | None) -> Hashable:
    properties = _get_properties(run)
    elements = properties.iterdescendants() if properties is not None else []
    return tuple((e.tag, *e.attrib.items()) for e in elements if get_local_name(e) not in _INVISIBLE_PROPERTIES)


def _get_text(node: _Node) -> str | None:
    return {"t": node.element.text or "", "noBreakHyphen": "\u2011"}.get(get_local_name(node.element))


def _get_field_marker(node: _Node) -> str | None:
    is_marker = get_local_name(node.element) == "fldChar"
    return node.element.get(f"{get_namespace_prefix(node.element)}fldCharType") if is_marker else None


def _get_content_parent(container: Element) -> Element:
    return next(container.iterchildren("{*}sdtContent"), container)


def _list_nodes(container: Element) -> list[_Node]:
    nodes = []
    for child in container:
        nodes += [_Node(element, child) for element in child] if get_local_name(child) == "r" else [_Node(child, None)]
    return [node for node in nodes if get_local_name(node.element) not in _PROPERTY_TAGS | _HINT_TAGS]


def _group_fields(nodes: Sequence[_Node]) -> Iterator[Sequence[_Node]]:
    """Yield the nodes of each outermost field that begins and ends in `nodes` together, and any other node alone."""
    field_ends, starts = {}, []
    for index, node in enumerate(nodes):
        if (marker := _get_field_marker(node)) == "begin":
            starts.append(index)
        elif marker == "end" and starts:
            field_ends[starts.pop()] = index
    index = 0
    while index < len(nodes):
        end = field_ends.get(index, index) + 1
        yield nodes[index:end]
        index = end


def _make_pair(opening: _CodeValue, children: list[InlineItem], closing: _CodeValue) -> list[InlineItem]:
    key = object()
    return [
        InlineCode(SpanRole.MARKUP, "<g>", opening, opens=key),
        *children,
        InlineCode(SpanRole.MARKUP, "</g>", closing, closes=key),
    ]


def _parse_field(nodes: Sequence[_Node]) -> list[InlineItem]:
    """The text of a link is translated. Word computes the result of any other field, such as a page number."""
    markers = list(map(_get_field_marker, nodes))
    instruction = "".join(node.element.text or "" for node in nodes if get_local_name(node.element) == "instrText")
    if instruction.split()[:1] != ["HYPERLINK"] or [*filter(None, markers)] != ["begin", "separate", "end"]:
        return [InlineCode(SpanRole.WORD, "<field/>", _CodeValue(nodes))]
    result_start = markers.index("separate") + 1
    children, properties = _parse_nodes(nodes[result_start:-1])
    return _make_pair(_CodeValue(nodes[:result_start], properties=properties), children, _CodeValue(nodes[-1:]))


def _parse_node(node: _Node) -> list[InlineItem]:
    tag = get_local_name(node.element)
    if tag in _CONTAINER_TAGS and _DATA_CONTROL_TAGS.isdisjoint(
        map(get_local_name, node.element.iterfind("{*}sdtPr/*"))
    ):
        children, properties = _parse_nodes(_list_nodes(_get_content_parent(node.element)))
        value = _CodeValue(container=node.element, properties=properties)
        return _make_pair(value, children, value)
    role = SpanRole.BREAK if tag in _BREAK_TAGS else SpanRole.WORD if tag in {"sdt", *_WORD_TAGS} else SpanRole.MARKUP
    # The start of a bookmark or a comment must stay before its end, and notes are numbered in order.
    return [InlineCode(role, f"<{tag}/>", _CodeValue([node]), is_ordered=role is SpanRole.MARKUP)]


def _parse_nodes(nodes: Sequence[_Node]) -> tuple[list[InlineItem], Element | None]:
    """Return the inline items, and the default run properties."""
    groups = [group for group in _group_fields(nodes) if _get_text(group[0]) != ""]
    keys = [None if _get_text(group[0]) is None else _get_format_key(group[0].run) for group in groups]
    character_counts: Counter[Hashable] = Counter()
    properties: dict[Hashable, Element | None] = {}
    for key, (node, *_) in zip(keys, groups, strict=True):
        if key is not None:
            character_counts[key] += len(_get_text(node) or "")
            properties.setdefault(key, _get_properties(node.run))
    default_key = max(character_counts, key=character_counts.__getitem__, default=None)
    items: list[InlineItem] = []
    for key, keyed_groups in groupby(zip(keys, groups, strict=True), lambda keyed_group: keyed_group[0]):
        if key is None:
            for _, group in keyed_groups:
                items += _parse_node(group[0]) if len(group) == 1 else _parse_field(group)
            continue
        text: list[InlineItem] = ["".join(_get_text(node) or "" for _, (node,) in keyed_groups)]
        items += text if key == default_key else _make_pair(_CodeValue(properties=properties[key]), text, _CodeValue())
    return items, properties.get(default_key)


def parse_paragraph(paragraph: Element) -> tuple[list[InlineItem], Element | None]:
    """Return the inline items, and the run properties of the text outside every pair."""
    return _parse_nodes(_list_nodes(paragraph))


def _clear_content(container: Element) -> None:
    container[:] = [child for child in container if get_local_name(child) in _PROPERTY_TAGS]


def _append_run(parent: Element, properties: Element | None) -> Element:
    run = etree.SubElement(parent, f"{get_namespace_prefix(parent)}r")
    if properties is not None:
        run.append(deepcopy(properties))
    return run


def _append_text(parent: Element, properties: Element | None, text: str) -> None:
    run, prefix = _append_run(parent, properties), get_namespace_prefix(parent)
    for index, part in enumerate(text.split("\u2011")):
        if index:
            etree.SubElement(run, f"{prefix}noBreakHyphen")
        if part:
            etree.SubElement(run, f"{prefix}t", {_XML_SPACE: "preserve"}).text = part


def write_paragraph(paragraph: Element, properties: Element | None, items: Sequence[InlineItem]) -> None:
    """Elements are moved, not copied, because a drawing can contain paragraphs that are rewritten later."""
    _clear_content(paragraph)
    stack = [(paragraph, properties)]
    for item in items:
        parent, properties = stack[-1]
        if isinstance(item, str):
            _append_text(parent, properties, item)
            continue
        for element, run in item.value.nodes:
            (parent if run is None else _append_run(parent, _get_properties(run))).append(element)
        if item.opens is not None:
            if (container := item.value.container) is not None:
                parent.append(container)
                _clear_content(parent := _get_content_parent(container))
            stack.append((parent, item.value.properties))
        elif item.closes is not None:
            stack.pop()
