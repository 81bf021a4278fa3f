"""BLEU and chrF, computed by sacreBLEU."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import estimate_ci

from transformer.errors import UserError
from transformer.evaluation import bootstrap
from transformer.evaluation.results import SystemScore
from transformer.text.languages import get_base_code, identify_language

logger = logging.getLogger(__name__)

# Their region is also a language code, but in lowercase they are still not meant as a pair.
_COMMON_LOCALES = {"de-ch", "fr-be", "fr-ca", "fr-ch", "it-ch", "ko-kr", "ms-my", "nl-be", "pt-br", "zh-tw", "zh-sg"}
# BLEU tokenizers for languages written without spaces between words, and for Korean.
# For Japanese, `char` is the tokenizer that WMT reports, and it requires no dictionary.
_TOKENIZER_BY_LANGUAGE = {"zh": "zh", "yue": "zh"} | dict.fromkeys(["ja", "ko", "th", "lo", "km", "my", "bo"], "char")


@dataclass(frozen=True)
class NamedLines:
    """The lines of a source, hypothesis or reference file, with a name for results and error messages."""

    name: str
    lines: list[str]


def check_line_counts(texts: Sequence[NamedLines]) -> None:
    first = texts[0]
    for other in texts[1:]:
        if len(other.lines) != len(first.lines):
            raise UserError(
                f"{first.name} has {len(first.lines):,} lines and {other.name} has {len(other.lines):,}. "
                "The files must be line-aligned."
            )
    if not first.lines:
        raise UserError(f"{first.name} is empty, so there is nothing to score.")


def resolve_target_language(label: str) -> str:
    """The target language's code, from a code ("ja", "zh-TW"), an English name ("Japanese") or a pair ("en-ja").

    A pair is in one letter case, which distinguishes "en-de" and "en-ca" from the locales "en-DE" and "en-CA".
    """
    first, _, second = label.partition("-")
    if not second:
        is_name = len(label) > 3 and "_" not in label
        return (is_name and identify_language(label)) or label
    is_locale = label.lower() in _COMMON_LOCALES or (first.islower() and not second[:2].islower())
    if is_locale or not (identify_language(first) and identify_language(second)):
        return label
    logger.info(f"Reading {label} as a language pair, with the target language {second}.")
    return second


def create_bleu_metric(language: str, tokenize: str | None = None, lowercase: bool = False) -> BLEU:
    tokenize = tokenize or _TOKENIZER_BY_LANGUAGE.get(identify_language(language) or get_base_code(language), "13a")
    if tokenize not in BLEU.TOKENIZERS:
        raise UserError(f"Unknown tokenizer {tokenize!r}. sacreBLEU supports {', '.join(BLEU.TOKENIZERS)}.")
    try:
        return BLEU(tokenize=tokenize, lowercase=lowercase, force=True)
    except (ImportError, RuntimeError) as error:  # the MeCab tokenizers require additional packages
        raise UserError(f"Cannot load the sacreBLEU tokenizer {tokenize}: {' '.join(str(error).split())}") from None


def score_systems(
    systems: Sequence[NamedLines],
    references: Sequence[NamedLines],
    bleu: BLEU,
    confidence: bool = False,
    compound_split: bool = False,
) -> list[SystemScore]:
    """Each later system is tested against the first by paired bootstrap. `confidence` adds 95% confidence intervals."""
    check_line_counts([*systems, *references])
    metrics = {"bleu": bleu, "chrf": CHRF(lowercase=bleu.lowercase)}
    reference_lines = [[line.rstrip() for line in reference.lines] for reference in references]
    results: list[dict[str, Any]] = [{"system": system.name, "lines": len(system.lines)} for system in systems]
    seed = bootstrap.select_seed()
    for (name, metric), signature_key in zip(metrics.items(), ("signature", "chrf_signature"), strict=True):
        baseline_samples = None
        for system, result in zip(systems, results, strict=True):
            statistics = metric._extract_corpus_statistics(system.lines, reference_lines)
            result[name] = metric._aggregate_and_compute(statistics).score
            signature = metric.get_signature()
            if confidence or len(systems) > 1:
                samples = bootstrap.resample_scores(metric, statistics, seed)
                if confidence:
                    result[f"{name}_ci"] = float(estimate_ci(samples)[1])
                    signature.update("bs", bootstrap.SAMPLE_COUNT)
                    signature.update("seed", seed)
                if baseline_samples is None:
                    baseline_samples = samples
                else:
                    difference = result[name] - results[0][name]
                    result[f"{name}_p_value"] = bootstrap.compute_p_value(samples, baseline_samples, difference)
            result[signature_key] = str(signature)
    if compound_split:
        for system, result in zip(systems, results, strict=True):
            result["compound_split_bleu"] = _compute_compound_split_bleu(system.lines, reference_lines)
    return [SystemScore(**result, hypotheses=system.lines) for system, result in zip(systems, results, strict=True)]


def _compute_compound_split_bleu(hypotheses: list[str], references: list[list[str]]) -> float:
    """Compute tokenized BLEU as the paper did for en-de: a hyphenated compound "a-b" counts as three tokens."""
    tokenize = BLEU(tokenize="13a").tokenizer

    def split_compounds(lines: list[str]) -> list[str]:
        ascii_quoted_lines = (re.sub("[„“”]", '"', line) for line in lines)
        return [re.sub(r"(\S)-(\S)", r"\1 ##AT##-##AT## \2", tokenize(line)) for line in ascii_quoted_lines]

    bleu = BLEU(tokenize="none", force=True)
    return bleu.corpus_score(split_compounds(hypotheses), [split_compounds(lines) for lines in references]).score
