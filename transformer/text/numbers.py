"""Compares the numbers of a sentence and its translation, whose separators may differ."""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache

import babel
import babel.numbers

from transformer.text.languages import get_base_code

NUMBER = r"(?:[1-9]\d{0,2}(?: \d{3})++(?!\d)|\d++)(?:[.,:'’٫٬]\d++)*+"
_NUMBER = re.compile(rf"({NUMBER})(?: ?((?i:p\.? ?m)\b|[万萬億亿兆만억조]))?")
_GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}(?:(\D)(?:\d\d\1)*\d{3}(?:\1\d{3})*)(?!\d)")  # also India's 1,00,000
_MYRIAD_UNITS = re.compile("[万萬億亿兆만억조]")
CURRENCY_CODES = {"$": "USD", "€": "EUR", "£": "GBP", "¥": "JPY", "₹": "INR"}


def canonicalize_number(number: str) -> str:
    """ASCII digits without thousands separators, with "." for any other separator: 1.5 and 15 remain distinct."""
    if not number.isascii():
        number = "".join(str(unicodedata.digit(character, character)) for character in number)
    if number.isdigit():
        return number
    if grouped := _GROUPED_INTEGER.match(number):
        number = number[: grouped.end()].replace(grouped[1], "") + number[grouped.end() :]
    # 08:00 and 8 are the same time, and 5.00 and 5 the same price.
    return re.sub(r"^0(?=\d\.)|\.00$", "", re.sub(r"\D", ".", number))


def find_number_values(text: str, other_text: str) -> Iterator[set[str]]:
    """For each number in `text`, the canonical forms that correspond to it in `other_text`, its translation."""
    # Chinese, Japanese and Korean count in units of 10,000, so only the significant digits are comparable.
    is_rescaled = bool(_MYRIAD_UNITS.search(text) or _MYRIAD_UNITS.search(other_text))
    for match in _NUMBER.finditer(text):
        value = canonicalize_number(match[1])
        values, (hour, separator, minutes) = {value}, value.partition(".")
        if is_rescaled:
            values.add("~" + value.replace(".", "").strip("0"))
        elif match[2] and len(hour) <= 2:  # 5 p.m. is 17:00
            values.add(f"{int(hour) + 12}{separator}{minutes}")
        yield values


@cache
def _load_locale(language: str) -> babel.Locale | None:
    return babel.Locale(code) if babel.localedata.exists(code := get_base_code(language)) else None


def localize_number(number: str, source_lang: str, target_lang: str) -> str:
    """Converts the separators of a number that has thousands separators. Any other could be a version or a section."""
    if not (grouped := _GROUPED_INTEGER.match(number)):
        return number
    source, target = _load_locale(source_lang), _load_locale(target_lang)
    if not (source and target) or grouped[1] != babel.numbers.get_group_symbol(source):
        return number
    getters = babel.numbers.get_group_symbol, babel.numbers.get_decimal_symbol
    return number.translate({ord(get_symbol(source)): get_symbol(target) for get_symbol in getters})


@cache
def compile_currency_pattern(symbol: str, language: str) -> re.Pattern[str]:
    """Matches the symbol, its ISO code, or the start of a word of the currency's name in `language`."""
    code = CURRENCY_CODES[symbol]
    name = babel.numbers.get_currency_name(code, locale=_load_locale(language) or "en")
    stems = [word[:4] for word in re.findall(r"\w{3,}", name)] or [name]
    return re.compile("|".join(map(re.escape, [symbol, code, *stems, name[-2:] if not name.isascii() else code])), re.I)
