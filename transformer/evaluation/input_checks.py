"""Detects hypotheses and references for which BLEU would be misleading."""

import logging
import re
from collections.abc import Sequence

from transformer.errors import UserError
from transformer.evaluation.metrics import NamedLines

logger = logging.getLogger(__name__)

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han: scripts that do not separate words with spaces.
_UNSPACED_CHARACTER = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_MAX_SAMPLED_LINES = 2000
_MAX_SEGMENTED_WORD_LETTERS = 4  # on average, in such a script


def _sample_lines(text: NamedLines) -> list[str]:
    return [line.strip() for line in text.lines[:: 1 + len(text.lines) // _MAX_SAMPLED_LINES] if line.strip()]


def _has_tab_columns(text: NamedLines) -> bool:
    lines = _sample_lines(text)
    return 2 * sum("\t" in line for line in lines) > len(lines)


def _is_tokenized(text: NamedLines) -> bool | None:
    """Whether a space precedes most final periods. None if no line has one."""
    lines = [line for line in _sample_lines(text) if line.endswith(".")]
    return 2 * sum(line.endswith(" .") for line in lines) > len(lines) if lines else None


def check_reference_script(references: Sequence[NamedLines], language: str) -> None:
    """For the 13a tokenizer, which would treat a whole sentence without spaces as one word."""
    for reference in references:
        words = " ".join(_sample_lines(reference)).split()
        letters = "".join(filter(str.isalpha, "".join(words)))
        is_segmented = len(letters) < _MAX_SEGMENTED_WORD_LETTERS * len(words)
        if 2 * len(_UNSPACED_CHARACTER.findall(letters)) > len(letters) and not is_segmented:
            raise UserError(
                f"{reference.name} is in a script without spaces between words, but the language {language!r} selects "
                "the 13a tokenizer. Pass --lang with a code such as ja, zh or th, or pass --tokenize."
            )


def check_tab_columns(texts: Sequence[NamedLines]) -> None:
    """Refuses tab-joined references. Columns are legitimate if every one of `texts` has them."""
    texts = [text for text in texts if _sample_lines(text)]
    with_tabs = [text.name for text in texts if _has_tab_columns(text)]
    without_tabs = [text.name for text in texts if not _has_tab_columns(text)]
    if with_tabs and without_tabs:
        raise UserError(
            f"Most lines of {with_tabs[0]} have tab-separated columns, but those of {without_tabs[0]} do not. "
            "Save each column as its own file: --reference is repeatable."
        )


def _describe_tokenization_mismatch(system: NamedLines, references: Sequence[NamedLines]) -> str | None:
    for reference in references:
        if {_is_tokenized(reference), _is_tokenized(system)} == {True, False}:
            tokenized, raw = (reference, system) if _is_tokenized(reference) else (system, reference)
            return f'{tokenized.name} is tokenized (its lines end in " ."), but {raw.name} is not'
    return None


def check_tokenization(
    systems: Sequence[NamedLines], references: Sequence[NamedLines], is_tokenizer_explicit: bool
) -> None:
    """Refuses tokenized text against raw text, unless the user selected a tokenizer."""
    for system in systems:
        if mismatch := _describe_tokenization_mismatch(system, references):
            if not is_tokenizer_explicit:
                raise UserError(f"{mismatch}. Detokenize it, or pass --tokenize 13a to score it as it is.")
            logger.warning(f"{mismatch}, which lowers the score.")
    if not is_tokenizer_explicit and all(map(_is_tokenized, references)):
        logger.warning(
            'The references are tokenized (their lines end in " ."), so the score is not comparable with those of '
            "detokenized text. To score the tokens as they are, pass --tokenize none."
        )


def warn_about_model_tokenization(translations: list[str], references: Sequence[NamedLines]) -> None:
    """Unlike a hypothesis file, a model's output cannot be corrected, so its score is right and is still reported."""
    if mismatch := _describe_tokenization_mismatch(NamedLines("the model's output", translations), references):
        logger.warning(f"Tokenization lowers the score: {mismatch}.")
