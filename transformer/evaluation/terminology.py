"""Term use: how many of the glossary terms in a source have their translation in the hypothesis."""

from collections import Counter
from typing import Any

from transformer.text.glossary import Glossary, count_term
from transformer.text.inline_markup import separate_markup
from transformer.text.parsing import parse_line
from transformer.text.segmentation import Segment
from transformer.text.truecasing import convert_to_all_caps, is_all_caps


def _extract_plain_text(line: str) -> str:
    unit = parse_line(line)
    return separate_markup(unit.text, Segment(unit.text, list(unit.spans), 0), set(), lambda text, _: text).text


def measure_term_use(glossary: Glossary, sources: list[str], hypotheses: list[str], language: str) -> dict[str, Any]:
    """Returns the keys listed in docs/scoring.md. Inflected forms count, as they do in translation."""
    term_count = used_count = 0
    for source, hypothesis in zip(map(_extract_plain_text, sources), map(_extract_plain_text, hypotheses), strict=True):
        has_all_caps = is_all_caps(source)
        for target, count in Counter(term.target for term in glossary.find_terms(source, has_all_caps)).items():
            term_count += count
            used_count += min(
                count, count_term(convert_to_all_caps(target) if has_all_caps else target, hypothesis, language)
            )
    term_use = 100 * used_count / term_count if term_count else None
    return {"term_count": term_count, "terms_used": used_count, "term_use": term_use}
