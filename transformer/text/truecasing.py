"""Truecasing. All-caps text is rare in training data, so it is truecased for the model and the output is uppercased."""

import re

from transformer.text.tokenizer import Tokenizer

_WORD = re.compile(r"[^\W\d_]+(?:['’][^\W\d_]+)*")


def is_all_caps(text: str) -> bool:
    letters = text.replace("ß", "")  # often stays lowercase in all-caps text
    # Most letters must be uppercase: `isupper` alone is true for a Japanese sentence that contains one acronym.
    return letters.isupper() and sum(map(str.isupper, letters)) > max(1, sum(map(str.isalpha, letters)) / 2)


def truecase_text(text: str, starts_sentence: bool, tokenizer: Tokenizer) -> str:
    """Convert each word of the all-caps `text` to its most likely casing in the source language."""
    first_word = _WORD.search(text) if starts_sentence else None

    def compute_cost(variant: str) -> tuple[bool, float]:
        return tokenizer.has_unknown_characters(variant), tokenizer.compute_surprisal(variant)

    def truecase_word(match: re.Match[str]) -> str:
        word = match[0]
        if len(word) > 1 and not word.strip("IVX"):  # a Roman numeral
            return word
        lowercase, capitalized = word.lower(), word.capitalize()
        is_sentence_initial = first_word is not None and match.start() == first_word.start()
        if is_sentence_initial and not tokenizer.has_unknown_characters(word[0]):
            return min([capitalized, word], key=compute_cost)
        if word == "I":
            return lowercase if tokenizer.has_unknown_characters(word) else word
        variants = [lowercase, capitalized, word]
        if "SS" in word:  # may be an uppercased ß
            variants += [variant.replace("ss", "ß") for variant in (lowercase, capitalized)]
        return min(variants, key=compute_cost)

    return _WORD.sub(truecase_word, text)


def convert_to_all_caps(text: str) -> str:
    return text.replace("ß", "ẞ").upper()  # `upper` maps ß to SS, which would conflate Maße and Masse
