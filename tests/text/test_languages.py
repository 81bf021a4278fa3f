import pytest

from transformer.text.languages import find_language_indices, get_base_code, identify_language


@pytest.mark.parametrize(("tag", "expected"), [("jap", "ja"), ("jp", "ja"), ("jpn_Jpan", "ja"), ("DE-ch", "de")])
def test_base_code_resolves_aliases(tag, expected):
    assert get_base_code(tag) == expected


@pytest.mark.parametrize(
    ("label", "expected"), [("deu", "de"), ("Japanese", "ja"), ("text_fr", "fr"), ("Hello", None), ("", None)]
)
def test_language_is_identified_by_code_or_english_name(label, expected):
    assert identify_language(label) == expected


@pytest.mark.parametrize(
    ("labels", "language", "other_language", "expected"),
    [
        (["Englisch", "Franzo\u0308sisch"], "fr", "en", [1]),
        (["английский", "русский"], "en", "ru", [0]),
        (["zh-TW", "zh-Hant", "zh-HK", "zh-Hans", "zh"], "zh-CN", "en", [3, 4]),
        (["zh-CN", "zh-TW"], "zh-Hant", "en", [1]),
        (["pt-PT", "Portuguese"], "pt-BR", "en", [1]),
        (["pt-PT", "pt-BR"], "pt", "en", [0, 1]),
        (["en-GB", "en"], "en", "de", [1]),
        (["en-GB", "en-US"], "en", "en-GB", [1]),
    ],
)
def test_labels_match_by_name_and_compatible_variant(labels, language, other_language, expected):
    assert find_language_indices(labels, language, other_language) == expected
