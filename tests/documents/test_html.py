import html
from collections import Counter

import html5lib
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.documents.mock_translators import (
    HostileTranslator,
    MockTranslator,
    extract_texts,
    hostile_texts,
    translate_string,
    words,
)

texts = st.lists(words | st.sampled_from([" ", "\n  ", "&amp;", "&lt;", "&nbsp;", " > ", "'"]), min_size=1).map("".join)
inlines = st.recursive(
    texts
    | st.sampled_from(["<br>", "<!-- note -->", "<code>a &lt; b</code>", '<span translate="no">Keep</span>'])
    | words.map("<img src=a.png alt='{}'>".format),
    lambda children: st.tuples(st.sampled_from(["b", "em", "x-tag"]), st.lists(children, max_size=3).map("".join)).map(
        lambda pair: f'<{pair[0]} class="c">{pair[1]}</{pair[0]}>'
    ),
    max_leaves=4,
)
paragraphs = st.lists(inlines, max_size=4).map("".join)
block_templates = ["<p>{}</p>", "<p>{}", "<ul><li>{}<li>b</ul>", "<table><tr><td>{}<td>b</table>", "<div>{}<hr>b</div>"]
blocks = st.builds(str.format, st.sampled_from(block_templates), paragraphs)
pages = st.lists(blocks | st.just("<script>if (a<b) go()</script>"), max_size=4).map(
    lambda parts: '<!DOCTYPE html><html lang="de"><meta charset="utf-8"><body>' + "\n".join(parts)
)


def parse_page(source):
    builder = html5lib.getTreeBuilder("etree")
    return html5lib.HTMLParser(builder, namespaceHTMLElements=False).parse(source)


def describe_page(source, transform=str):
    """List the elements with their text, with `transform` applied to what should be translated."""
    descriptions = []
    for element in parse_page(source).iter():
        is_kept = element.tag in ("code", "script", "span") or not isinstance(element.tag, str)
        text, tail = (" ".join((text or "").split()) for text in (element.text, element.tail))
        attributes = {name: transform(value) if name == "alt" else value for name, value in element.items()}
        descriptions.append((element.tag, attributes, text if is_kept else transform(text), transform(tail)))
    return descriptions


def count_edges(source):
    return Counter((parent.tag, child.tag, *child.keys()) for parent in parse_page(source).iter() for child in parent)


@settings(max_examples=30)
@given(pages)
def test_identity_translation_changes_nothing(page):
    assert translate_string(page, ".html", MockTranslator()) == page


@settings(max_examples=30)
@given(pages)
def test_only_text_is_translated(page):
    assert describe_page(translate_string(page, ".html")) == describe_page(page, str.swapcase)


@settings(max_examples=30)
@given(pages, st.data())
def test_model_output_cannot_change_the_elements(page, data):
    assert count_edges(translate_string(page, ".html", HostileTranslator(data))) == count_edges(page)


@given(hostile_texts.filter(str.isprintable))
def test_model_output_is_read_back_as_text(text):
    output = translate_string("<p title=a>b</p>", ".html", MockTranslator(lambda _: text))
    paragraph = parse_page(output).find("body/p")
    assert (paragraph.get("title"), paragraph.text) == (text, text)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("<p>\n  A <b>red</b>\n  ball.\n</p>", ["A <b>red</b> ball."]),
        ("<p>It&#39;s a caf&eacute;, 1 < 2</p>", ["It's a café, 1 < 2"]),
        ("<title>A &amp; B</title><meta name=description content='A page'>", ["A & B", "A page"]),
        ("<p translate=no>a<p>b", ["b"]),
        ("<ul><li class='x notranslate'>a<ul><li>b</ul><li>c</ul>", ["c"]),
        ('<div translate="no" title="a"><img alt="b"><p translate="yes">c</p></div>', ["c"]),
        ("<pre>a <b>b</b></pre><style>p{}</style><textarea placeholder=c>d</textarea>", ["c"]),
        ('<html lang="en"><p lang="fr">Oui</p><p lang="en-GB">Yes</p>', ["Yes"]),
        ('<a href="/">Home</a> | <a href="/b">About</a>', ["Home", "About"]),
        ("<input type=submit value=Send><input type=submit name=a value=save><input value=x>", ["Send"]),
        ("<p>a <?php echo $b->c; ?> d</p>", ["a", "d"]),
        ("<p>Truncated <a href=", ["Truncated"]),
    ],
)
def test_extracted_text(source, expected):
    assert extract_texts(source, ".html") == expected


def test_option_without_value_keeps_the_value_that_it_submits():
    output = translate_string("<select><option>Red &amp; blue<option value=1>Green</select>", ".html")
    assert output == '<select><option value="Red &amp; blue">rED &amp; BLUE<option value=1>gREEN</select>'


@pytest.mark.parametrize(
    ("start_tag", "target_lang", "expected"),
    [
        ("<html>", "deu", {"lang": "de"}),
        ("<HTML LANG=en xml:lang='en'>", "pt_br", {"lang": "pt-BR", "xml:lang": "pt-BR"}),
        ("<html lang>", "ar", {"lang": "ar", "dir": "rtl"}),
        ("<html dir=rtl>", "de", {"lang": "de", "dir": "ltr"}),
    ],
)
def test_language_and_direction_are_updated(start_tag, target_lang, expected):
    output = translate_string(f"{start_tag}<p>a", ".html", MockTranslator(target_lang=target_lang))
    assert parse_page(output).attrib == expected


@pytest.mark.parametrize("head", ["<head></head>", "<meta charset=iso-8859-1>", '<meta charset="UTF-8">'])
def test_translation_is_decoded_correctly_under_any_declared_encoding(head):
    output = translate_string(f"<html>{head}<p>a</p>", ".html", MockTranslator(lambda _: "Größe 東"))
    assert html5lib.parse(output.encode(), namespaceHTMLElements=False).findtext("body/p") == "Größe 東"
    assert "Größe" in (output if "UTF-8" in head else html.unescape(output))


def test_omitted_end_tags_do_not_count_as_nesting():
    source = "<table>" + "<tr><td><p><font>a" * 300 + "</table><dl>" + "<dt>a<dd><a name=x>a" * 300
    assert translate_string(source, ".html") == source.replace(">a", ">A")
