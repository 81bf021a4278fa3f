"""Count the source items that translations do not preserve. See docs/fidelity.md.

    python scripts/bench/fidelity.py SOURCE REFERENCE HYPOTHESIS...

An item counts only if the reference has it verbatim; a number, if the reference has the same digits. The patterns are
heuristic, and deliberately independent of those that the translation pipeline uses.
"""

import argparse
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

TAG = r"</?[A-Za-z][^<>]*>"
ELEMENT = r"<([A-Za-z]\w*)[^<>]*>([^<>]*)</\1>"
URL = r"https?://[^\s<>\"]+[^\s<>\".,)]"
PLACEHOLDER = r"%\(\w+\)[sd]|%\d\$[@sd]|%[@sd]|\{\w+\}|\$\{\w+\}"
EXTENSIONS = "jar|tmx|txt|xml|html|po|json|properties|exe|sh|zip|conf|ini|prefs|project|py|docx|odt|csv|tbx|plist"
EXTENSIONS += "|app|bat|log|yml"
PATH = rf"(?<![\w/])(?:~?/?(?:[\w.-]+[/\\])+[\w.*-]*\w/?|[\w*-]*\.(?:{EXTENSIONS}))(?!\w)"
NAME = r"(?<=[a-z,] )[A-Z][A-Za-z]{2,}\b|\b[A-Z][a-z]+[A-Z][A-Za-z]*\b"
GERMAN_DOUBLED_WORD = r"\b(die|der|das|den|hat|ist|war|wird|sind|haben|werden|sie|Sie),? \1\b"
REPETITION = r"([^\W\d]{2,12}?-?)\1{2,}|\b([^\W\d]{3,}(?: \w+){0,3})[ ,-]+\2\b"


def remove_markup(text: str) -> str:
    return re.sub(f"{TAG}|{URL}|{PLACEHOLDER}", " ", text)


def count_numbers(text: str) -> Counter[str]:
    text = re.sub(r"(?<=\d)[ \u00a0\u202f](?=\d{3}\b)", "", remove_markup(text))
    return Counter(re.sub(r"\D", "", number) for number in re.findall(r"\d+(?:[.,:]\d+)*", text))


def has_repetition(text: str) -> bool:
    return bool(re.search(REPETITION, re.sub(GERMAN_DOUBLED_WORD, r"\1", remove_markup(text))))


def is_well_formed(text: str) -> bool:
    try:
        ElementTree.fromstring(f"<line>{text}</line>")
    except ElementTree.ParseError:
        return False
    return True


def count_empty_elements(text: str) -> int:
    return sum(not content.strip() for _, content in re.findall(ELEMENT, text))


def check_line(source: str, reference: str, hypothesis: str) -> Iterator[tuple[str, int, int]]:
    """Yields a kind of damage, its count, and the number of items that it could affect."""
    numbers = count_numbers(source) & count_numbers(reference)
    yield "numbers", (numbers - count_numbers(hypothesis)).total(), numbers.total()
    plain_source = remove_markup(source)
    items_by_kind = {
        "names": re.findall(NAME, re.sub(PATH, " ", plain_source)),
        "paths": [x for x in re.findall(PATH, plain_source) if "." in x or x[0] in "/~" or x.count("/") > 1],
        "URLs": re.findall(URL, source),
        "placeholders": re.findall(PLACEHOLDER, source),
        "tags": re.findall(TAG, source),
    }
    for kind, items in items_by_kind.items():
        for item, count in Counter(items).items():
            expected_count = min(count, reference.count(item))
            yield kind, max(0, expected_count - hypothesis.count(item)), expected_count
    elements = [match for match in re.finditer(ELEMENT, source) if match[2].strip()]
    for element in elements:
        if element[0] in reference and element[2] in hypothesis:
            yield "pairs misplaced", element[0] not in hypothesis, 1
    emptied_count = max(0, count_empty_elements(hypothesis) - count_empty_elements(source))
    yield "pairs emptied", min(len(elements), emptied_count), len(elements)
    if is_well_formed(source):
        yield "ill-formed lines", not is_well_formed(hypothesis), 1
    is_expected = has_repetition(source) or has_repetition(reference)
    yield "lines with repetition", has_repetition(hypothesis) and not is_expected, 1


def read_lines(path: Path) -> list[str]:
    return path.read_bytes().decode().removesuffix("\n").split("\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("reference", type=Path)
    parser.add_argument("hypotheses", type=Path, nargs="+")
    arguments = parser.parse_args()
    for path in arguments.hypotheses:
        failures, totals = Counter[str](), Counter[str]()
        for lines in zip(*map(read_lines, (arguments.source, arguments.reference, path)), strict=True):
            for kind, failure_count, total in check_line(*lines):
                failures[kind] += failure_count
                totals[kind] += total
        print(path)
        for kind, total in (+totals).items():
            print(f"  {kind}: {failures[kind]:,} of {total:,} ({failures[kind] / total:.1%})")


if __name__ == "__main__":
    main()
