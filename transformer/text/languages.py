"""Match language codes and names in configs, table headers and TMX attributes."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache

import babel
import babel.core

# Parts of a column label that do not identify the language: "(UK)" in "English (UK)", "text" in "text_en".
_LABEL_QUALIFIER = re.compile(r"\([^()]*\)|\b(?:text|sentence|segment|translation|source|target|src|tgt)s?\b")
_LANGUAGES_WITHOUT_SPACES = {"ja", "zh", "yue", "wuu", "lzh"}
_LANGUAGE_TAG = re.compile(r"([a-z]{2,3})(?:-(?:[a-z]{2}|[a-z]{4}|\d{3})){0,2}")
_NONSTANDARD_CODES = {"jp": "ja", "jap": "ja"}  # a country code that file names often use, and a code of OPUS
_DISPLAY_LANGUAGES = ("en", "de", "fr", "es")  # language names in these languages are recognized for every pair
_MAX_LABEL_LENGTH = 60


def normalize_language_tag(tag: str) -> str:
    """'EN_us' -> 'en-us'"""
    return tag.strip().lower().replace("_", "-")


@cache
def get_base_code(tag: str) -> str:
    """Return the primary language subtag: 'de' for 'de', 'DE-ch', 'deu' and 'deu_Latn'."""
    code = re.split(r"[-.]", normalize_language_tag(tag))[0]
    if len(code) == 3:
        code = babel.core.get_global("language_aliases").get(code, code).split("_")[0]
    return _NONSTANDARD_CODES.get(code, code)


def format_bcp47_tag(language: str) -> str:
    """'deu' -> 'de'; 'pt_br' -> 'pt-BR'"""
    subtags = normalize_language_tag(language).split("-")[1:]
    subtags = [subtag.title() if len(subtag) == 4 else subtag.upper() for subtag in subtags]
    return "-".join([get_base_code(language), *subtags])


@cache
def _get_language_names(code: str, other_code: str) -> set[str]:
    """Return the lowercase names of `code` in its own language, in `other_code` and in `_DISPLAY_LANGUAGES`."""
    locales = (locale for locale in {code, other_code, *_DISPLAY_LANGUAGES} if babel.localedata.exists(locale))
    names = (babel.Locale(locale).languages.get(code) for locale in locales)
    return {name.lower() for name in names if name}


@cache
def _get_codes_by_english_name() -> dict[str, str]:
    return {name.lower(): code for code, name in babel.Locale("en").languages.items()}


def _remove_qualifiers(label: str) -> str:
    if len(label) > _MAX_LABEL_LENGTH:
        return ""
    return _LABEL_QUALIFIER.sub("", unicodedata.normalize("NFC", normalize_language_tag(label))).strip(" -\xa0")


def identify_language(label: str) -> str | None:
    """Return the base code if `label` is a language code or an English language name, else None."""
    label, codes_by_name = _remove_qualifiers(label), _get_codes_by_english_name()
    if label in codes_by_name:
        return get_base_code(codes_by_name[label])
    if _LANGUAGE_TAG.fullmatch(label) and get_base_code(label) in codes_by_name.values():
        return get_base_code(label)
    return None


def matches_language(label: str, language: str, other_language: str = "") -> bool:
    """Return whether `label`, such as 'en', 'EN-us', 'text_eng' or 'English (UK)', denotes any variant of `language`.

    `label` may also be the name of `language` in `other_language`.
    """
    label, code = _remove_qualifiers(label), get_base_code(language)
    if not label:
        return False
    if label == normalize_language_tag(language) or (_LANGUAGE_TAG.fullmatch(label) and get_base_code(label) == code):
        return True
    return label in _get_language_names(code, get_base_code(other_language) or code)


def _get_script_and_region(label: str) -> tuple[str, str]:
    """'zh-TW' -> ('hant', 'tw'); 'sr-Latn' -> ('latn', ''); a label with no such subtag -> ('', '')."""
    tag = _remove_qualifiers(label)
    subtags = tag.split("-")[1:] if _LANGUAGE_TAG.fullmatch(tag) else []
    script = next((subtag for subtag in subtags if len(subtag) == 4), "")
    region = next((subtag for subtag in subtags if len(subtag) < 4), "")
    if region and not script:
        likely_subtags, code = babel.core.get_global("likely_subtags"), get_base_code(tag)
        if likely_locale := likely_subtags.get(f"{code}_{region.upper()}") or likely_subtags.get(code):
            script = likely_locale.split("_")[1].lower()
    return script, region


def is_other_variant(label: str, language: str, ignore_region: bool = False) -> bool:
    """Return whether both specify a script or a region, and these differ, as in 'zh-TW' and 'zh-CN'."""
    subtag_pairs = list(zip(_get_script_and_region(label), _get_script_and_region(language), strict=True))
    return any(first and second and first != second for first, second in subtag_pairs[: 1 if ignore_region else 2])


def find_language_indices(labels: Sequence[str], language: str, other_language: str) -> list[int]:
    """Return the indices of the labels that denote `language`.

    Exact matches take precedence. `other_language`, and a conflicting variant of `language`, never match.
    """
    tag, other_tag = normalize_language_tag(language), normalize_language_tag(other_language)
    exact_indices = [i for i, label in enumerate(labels) if normalize_language_tag(label) == tag]
    return exact_indices or [
        i
        for i, label in enumerate(labels)
        if normalize_language_tag(label) != other_tag
        and matches_language(label, language, other_language)
        and not is_other_variant(label, language)
    ]


def has_final_punctuation(language: str) -> bool:
    """Return whether sentences end with a punctuation mark. In Thai and Lao they end with a space."""
    return get_base_code(language) not in ("th", "lo")


def get_sentence_separator(language: str) -> str:
    """Return the separator between sentences: "" for Chinese and Japanese, otherwise a space."""
    return "" if get_base_code(language) in _LANGUAGES_WITHOUT_SPACES else " "
