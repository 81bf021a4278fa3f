"""Placement of inline tags, in lines and in the text units of documents. An XML parser is the oracle."""

import re
from itertools import count
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import make_untrained_model
from tests.translation.mocks import make_mock_translator
from transformer.decoding.factory import BackendOptions, create_backend
from transformer.text.spans import Span, SpanRole
from transformer.text.units import TextUnit

TEXTS = ["dog", " the cat ", "s", " ", ". The man ", "12", "東京", "%s", ", ", "<x/>", "<br/>", "&amp;", "A", "😀"]
FRAGMENTS = st.recursive(
    st.sampled_from(TEXTS),
    lambda children: st.lists(children, max_size=4).map("".join) | children.map("<e>{}</e>".format),
    max_leaves=14,
)
MODELS = st.sampled_from([str, lambda text: "Hund", lambda text: "a", lambda text: text[::-1] + " <b> & Katze"])


def number_elements(fragment):
    """Gives each element a name of its own."""
    stack, numbers = [], count()

    def rename_tag(match):
        if match[1]:
            return f"</e{stack.pop()}>"
        stack.append(next(numbers))
        return f"<e{stack[-1]}>"

    return re.sub("<(/?)e>", rename_tag, fragment)


def describe_elements(line):
    """For each element: its name, and whether it has text."""
    root = ElementTree.fromstring(f"<root>{line}</root>")
    return sorted((x.tag, bool("".join(x.itertext()).strip())) for x in root.iter())


def make_unit(line):
    tags = re.finditer(r"</?(e(\d+)|x/|br/)>|&amp;", line)
    roles = {"br/": SpanRole.BREAK, None: SpanRole.WORD}
    spans = [Span(*tag.span(), roles.get(tag[1], SpanRole.MARKUP), tag[2] and int(tag[2])) for tag in tags]
    return TextUnit(line, tuple(spans))


def render_unit(unit, translation):
    span_texts = [unit.text[span.start : span.end] for span in unit.spans]
    parts = translation.parts
    return "".join(span_texts[x] if isinstance(x, int) else x.replace("&", "&amp;").replace("<", "&lt;") for x in parts)


@given(st.lists(FRAGMENTS, min_size=1, max_size=4), MODELS, st.integers(0, 9))
def test_structure_survives_any_output_and_any_alignment(fragments, translate_text, seed):
    line = number_elements("A <e>dog</e> " + "".join(fragments))
    translator = make_mock_translator(translate_text)
    translator.backend.rng = np.random.default_rng(seed)
    assert describe_elements(translator.translate([line])[0]) == describe_elements(line)
    [translation] = translator.translate_units([unit := make_unit(line)])
    assert sorted(part for part in translation.parts if isinstance(part, int)) == list(range(len(unit.spans)))
    assert describe_elements(render_unit(unit, translation)) == describe_elements(line)


@pytest.mark.parametrize(
    ("line", "output", "expected"),
    [
        ("<b>Tom</b> sees <i>Anna</i>.", "Anna wird von Tom gesehen.", "<i>Anna</i> wird von <b>Tom</b> gesehen."),
        ("<a>%s</a> settings", "Optionen von X", "Optionen von <a>%s</a>"),
        ("Open <u>Red Box</u> now", "Öffne nun die Red Box hier", "Öffne nun die <u>Red Box</u> hier"),
        ("<m><u>Tom</u><u>Anna</u></m> go", "Tom Anna gehen", "<m><u>Tom</u><u>Anna</u></m> gehen"),
        ('(11)<x id="1"/>The dog', "Der Hund", '(11)<x id="1"/>Der Hund'),
        ("<b>A dog runs. It</b> sleeps.", "Es geht.", "<b>Es geht. Es</b> geht."),
        ("<b>file</b> <i>name</i>", "Dateiname", "<b>Datei</b><i>name</i>"),
    ],
)
def test_elements_follow_their_words(line, output, expected):
    assert make_mock_translator(lambda text: output).translate([line]) == [expected]


def test_text_of_a_unit_is_literal_but_its_addresses_are_protected():
    translator = make_mock_translator()
    [translation] = translator.translate_units([TextUnit("Type <b> or &amp; at https://a.org now")])
    assert translation.parts == ("Type <b> or &amp; at https://a.org now",)
    assert translator.backend.source_texts == ["Type <b> or &amp; at X now"]


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [(BackendOptions("fp32", "cpu", True), 1e-5), (BackendOptions("fp32", "cpu"), 1e-5), (BackendOptions("int8"), 0.1)],
)
def test_batched_cross_attention_equals_that_of_each_pair(options, tolerance):
    backend, rng = create_backend(make_untrained_model(), options), np.random.default_rng(0)
    pairs = [tuple(rng.integers(4, 400, rng.integers(1, 40)).tolist() for _ in "st") for _ in range(12)]
    for actual, expected in zip(backend.compute_cross_attention(pairs), backend.compute_attention(pairs), strict=True):
        torch.testing.assert_close(torch.from_numpy(actual), expected.cross.mean(dim=1), atol=tolerance, rtol=0)
