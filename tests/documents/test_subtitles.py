import html
import re

import pytest
import srt
import webvtt
from hypothesis import given
from hypothesis import strategies as st

from tests.documents.mock_translators import HostileTranslator, MockTranslator, extract_texts, translate_string, words

line_templates = st.sampled_from(["{} {}", "- {} {}", "<i>{}</i> {}", "<b>{} {}</b>"])
cue_texts = st.lists(st.builds(str.format, line_templates, words, words), min_size=1, max_size=3).map("\n".join)
cue_lists = st.lists(cue_texts, min_size=1, max_size=4)
SRT_CUE = "1\n00:00:01,000 --> 00:00:02,000\n"
VTT_CUE = "WEBVTT\n\n00:01.000 --> 00:02.000\n"


def format_subtitles(texts, suffix):
    if suffix == ".srt":
        return "".join(f"{i}\n00:00:0{i},000 --> 00:00:0{i},500 X1:40\n{text}\n\n" for i, text in enumerate(texts, 1))
    cues = "".join(f"id{i}\n00:0{i}.000 --> 00:0{i}.500 align:start\n{text}\n\n" for i, text in enumerate(texts))
    return f"WEBVTT title\n\nSTYLE\n::cue {{ color: red }}\n\nNOTE a comment\n\n{cues}"


def read_cues(source, suffix):
    """Return the metadata and the text of each cue."""
    if suffix == ".srt":
        return [((cue.index, cue.start, cue.end, cue.proprietary), cue.content) for cue in srt.parse(source)]
    return [((cue.identifier, cue.start, cue.end), cue.raw_text) for cue in webvtt.from_string(source)]


@pytest.mark.parametrize("suffix", [".srt", ".vtt"])
class TestProperties:
    @given(cue_lists)
    def test_identity_translation_changes_nothing(self, suffix, texts):
        source = format_subtitles(texts, suffix)
        assert translate_string(source, suffix, MockTranslator()) == source

    @given(cue_lists)
    def test_only_cue_text_is_translated(self, suffix, texts):
        output = translate_string(format_subtitles(texts, suffix), suffix)
        translations = [text for _, text in read_cues(output, suffix)]
        assert output == format_subtitles(translations, suffix)
        for text, translation in zip(texts, translations, strict=True):
            assert translation.split() == re.sub("</?[IB]>", lambda tag: tag[0].lower(), text.swapcase()).split()

    @given(cue_lists, st.data())
    def test_model_output_cannot_add_a_cue_or_a_tag(self, suffix, texts, data):
        source = format_subtitles(texts, suffix)
        output = translate_string(source, suffix, HostileTranslator(data))
        expected, actual = (
            [(metadata, sorted(re.findall("<[/!A-Za-z][^>]*>", text))) for metadata, text in read_cues(cues, suffix)]
            for cues in (source, output)
        )
        assert actual == expected


@pytest.mark.parametrize(
    ("text", "translation", "expected"),
    [
        ("What brings\nyou here?", "Was bringt dich in das Land?", "Was bringt dich\nin das Land?"),
        ("Short.", "Kurz und gut.", "Kurz und gut."),
        (
            "Short.",
            "Dieser Satz ist viel zu lang für nur eine Zeile.",
            "Dieser Satz ist viel zu\nlang für nur eine Zeile.",
        ),
        ("Two\nlines.", "これは、二行の字幕です。", "これは、二行\nの字幕です。"),
        ("Two\nlines.", "Einwort.", "Einwort."),
    ],
)
def test_cue_is_translated_whole_and_wrapped_again(text, translation, expected):
    translator = MockTranslator(lambda _: translation)
    assert translate_string(SRT_CUE + text, ".srt", translator) == SRT_CUE + expected
    assert translator.texts == [text.replace("\n", " ")]


def test_each_speaker_keeps_a_line():
    assert translate_string(SRT_CUE + "{\\an8}- a b c d e\n- f", ".srt") == SRT_CUE + "{\\an8}- A B C D E\n- F"


def test_srt_without_blank_lines_or_with_extra_ones():
    source = f"\n{SRT_CUE}a\n{SRT_CUE}\nb\n \n\n{SRT_CUE}\n{SRT_CUE}1984\n\n{SRT_CUE}c\n\n\n"
    assert extract_texts(source, ".srt") == ["a", "b", "c"]


def test_srt_keeps_its_byte_order_mark():
    assert translate_string(f"\ufeff{SRT_CUE}a", ".srt") == f"\ufeff{SRT_CUE}A"


def test_vtt_entities_voices_and_timestamps():
    output = translate_string(VTT_CUE + "<v Ann>a &amp; <00:01.500><c.red>b</c> &lt;i&gt;", ".vtt")
    assert output == VTT_CUE + "<v Ann>A &amp; <00:01.500><c.red>B</c> &lt;I&gt;"
    assert html.unescape(translate_string(VTT_CUE + "a", ".vtt", MockTranslator(lambda _: "-->"))).endswith("\n-->")


def test_vtt_line_of_spaces_separates_cues_unless_it_follows_a_timing():
    assert extract_texts(VTT_CUE + " \na\n \nid\n00:03.000 --> 00:04.000\nb\n\t\nNOTE c", ".vtt") == ["a", "b"]


def test_vtt_language_header_is_updated():
    assert translate_string("WEBVTT\nLanguage: en\n", ".vtt") == "WEBVTT\nLanguage: de\n"
