"""Translators for the adapter tests, which keep the contract of `Translator.translate_units`."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

from hypothesis import strategies as st

from transformer.text.spans import SpanRole
from transformer.text.units import UnitTranslation
from transformer.translation.documents import translate_document

# What a model could write, if it tried to break each format.
_SYNTAX = [
    *"<>&\"'`*_~[](){}|\\#%$!:=+-.\n\r\t\x00\x1b\u2028\ufffe é東",
    *("<script>", "</p>", "<b>", "<!--", "-->", "]]>", "&amp;", "&#60;", "**", "```", "](x)", "[^1]", "1.", "\n\n"),
    *("%s", "%(x)d", "{x}", "''", "{\\an8}", "00:00:01,000 --> 00:00:02,000", "word"),
]
hostile_texts = st.lists(st.sampled_from(_SYNTAX), min_size=1, max_size=6).map("".join)
words = st.text("abcdefgXYZäéж", min_size=1, max_size=6)


def split_unit(unit):
    """Return the parts of a translation that equals `unit`."""
    parts, cursor = [], 0
    for index, span in enumerate(unit.spans):
        parts += [unit.text[cursor : span.start], index]
        cursor = span.end
    return [part for part in [*parts, unit.text[cursor:]] if part != ""]


class MockTranslator:
    """Applies `translate_text` to the text between spans, and records the units."""

    quiet = True

    def __init__(self, translate_text=str, target_lang="de"):
        self.translate_text, self.units = translate_text, []
        info = SimpleNamespace(source_lang="en", target_lang=target_lang)
        self.model = SimpleNamespace(info=info, tokenizer=SimpleNamespace(language_tags=frozenset()))

    @property
    def texts(self):
        return [unit.text for unit in self.units]

    def translate_parts(self, unit):
        return [self.translate_text(part) if isinstance(part, str) else part for part in split_unit(unit)]

    def translate_units(self, units, beam=None, batch_size=None):
        for unit in units:
            self.units.append(unit)
            yield UnitTranslation(tuple(self.translate_parts(unit)))


class HostileTranslator(MockTranslator):
    """Writes syntax in place of text, and shuffles whatever may move: siblings between two BREAK spans."""

    def __init__(self, data):
        super().__init__(
            lambda text: data.draw(hostile_texts) + "w" + data.draw(hostile_texts) if text.strip() else text
        )
        self.data = data

    def translate_parts(self, unit):
        stack, open_pairs = [[]], set()  # for each open pair, its children as lists of parts
        for part in super().translate_parts(unit):
            pair = None if isinstance(part, str) else unit.spans[part].pair
            if pair is None:
                stack[-1].append([part])
            elif pair not in open_pairs:
                open_pairs.add(pair)
                stack.append([[part]])
            else:
                opening, *children = stack.pop()
                stack[-1].append([*opening, *self._shuffle_siblings(children, unit), part])
        [children] = stack
        return self._shuffle_siblings(children, unit)

    def _shuffle_siblings(self, siblings, unit):
        result, movable = [], []
        for sibling in [*siblings, []]:
            if sibling and all(
                isinstance(part, str) or unit.spans[part].role is not SpanRole.BREAK for part in sibling
            ):
                movable.append(sibling)
            else:
                result += [part for parts in self.data.draw(st.permutations(movable)) for part in parts] + sibling
                movable = []
        return result


def translate_bytes(content, suffix, translator=None):
    """By default, the translation swaps the case of every letter."""
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, f"input{suffix}"), Path(directory, f"output{suffix}")
        input_path.write_bytes(content)
        translate_document(translator or MockTranslator(str.swapcase), input_path, output_path)
        return output_path.read_bytes()


def translate_string(source, suffix, translator=None):
    return translate_bytes(source.encode(), suffix, translator).decode()


def extract_texts(source, suffix):
    translator = MockTranslator()
    translate_bytes(source if isinstance(source, bytes) else source.encode(), suffix, translator)
    return translator.texts
