"""Parses and serializes XML with lxml. No entity is expanded, and nothing is fetched."""

from lxml import etree

from transformer.errors import UserError

type Element = etree._Element


def parse_xml(data: bytes, name: str) -> Element:
    """libxml2 limits the nesting to 256 levels, and a text node to 10 MB."""
    parser = etree.XMLParser(resolve_entities=False, load_dtd=False, no_network=True, strip_cdata=False)
    try:
        root = etree.fromstring(data, parser)
    except etree.XMLSyntaxError as error:
        reason = error.msg.partition(", line ")[0].partition(", use XML_PARSE_HUGE")[0].strip()
        raise UserError(f"{name}, line {error.lineno or 1}: the XML cannot be parsed ({reason}).") from None
    dtd = root.getroottree().docinfo.internalDTD
    for entity in dtd.entities() if dtd is not None else []:  # type: ignore[union-attr]
        raise UserError(
            f"{name}, before line {root.sourceline}: the DOCTYPE declares the entity {entity.name!r}, and entities "
            "are not expanded. Replace it with its text."
        )
    return root


def serialize_xml(root: Element) -> bytes:
    tree = root.getroottree()
    standalone = b' standalone="yes"' if tree.docinfo.standalone else b""
    return b'<?xml version="1.0" encoding="UTF-8"%b?>\n%b\n' % (standalone, etree.tostring(tree, encoding="utf-8"))


def get_local_name(element: Element) -> str:
    """Return "" for a comment, a processing instruction or an entity reference."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def get_namespace_prefix(element: Element) -> str:
    """Return the "{uri}" that starts the tag of `element`, or "" if it has no namespace."""
    return element.tag.removesuffix(get_local_name(element))
