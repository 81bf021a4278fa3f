"""Evaluation from Python."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace

from transformer.api.progress import show_progress
from transformer.config import LanguagePair
from transformer.errors import UserError
from transformer.evaluation import input_checks, metrics, test_sets
from transformer.evaluation.arguments import Text, Texts, check_combination, name_items, resolve_text, resolve_texts
from transformer.evaluation.models import (
    LoadOptions,
    Model,
    ModelPath,
    ModelSystem,
    get_common_languages,
    get_common_tokenizer,
)
from transformer.evaluation.results import Evaluation
from transformer.evaluation.terminology import measure_term_use
from transformer.text.glossary import Glossary
from transformer.translation.resources import PairSource, load_glossary


def evaluate(
    models: Model | Iterable[Model] | Mapping[str, Model] | None = None,
    *,
    corpus: test_sets.CorpusSource | None = None,
    source: Text | None = None,
    reference: Texts | None = None,
    hypothesis: Texts | None = None,
    lang: str | None = None,
    tokenize: str | None = None,
    lowercase: bool = False,
    confidence: bool = False,
    compound_split: bool = False,
    glossary: PairSource | Glossary | None = None,
    ensemble: ModelPath | Iterable[ModelPath] | None = None,
    beam: int | None = None,
    batch_size: int | None = None,
    length_penalty: float | None = None,
    precision: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    target_lang: str | None = None,
) -> Evaluation:
    """Score `hypothesis` and then `models` on one test set. The keywords are the options of `transformer evaluate`.

    A model is a path or a Translator. `source`, `reference` and `hypothesis` are each a file or a list of lines, and
    the last two may be a list of those. A dict of models or of hypotheses gives them names.
    """
    named_models, members = name_items(models, "model"), name_items(ensemble, "member")
    source_text = None if source is None else resolve_text(source, "source")
    references, hypotheses = resolve_texts(reference, "reference"), resolve_texts(hypothesis, "hypothesis")
    check_combination(
        has_model=bool(named_models),
        has_corpus=corpus is not None,
        has_source=source is not None,
        has_reference=bool(references),
        has_hypothesis=bool(hypotheses),
        has_glossary=glossary is not None,
    )
    if not named_models and (members or length_penalty is not None):
        raise UserError("--ensemble and --length-penalty apply to decoding, so they require a MODEL.")
    if not (named_models or (lang := lang or target_lang)):
        raise UserError("Add --lang with the target language, such as de or ja: it selects the BLEU tokenizer.")

    with show_progress(), ExitStack() as stack:
        if named_models and threads is not None:
            import torch

            from transformer.runtime.threads import set_thread_count

            stack.callback(torch.set_num_threads, torch.get_num_threads())
            set_thread_count(threads)
        options = LoadOptions(precision, device, target_lang, tuple(path for _, path in members), length_penalty)
        suffix = "".join(f" + {name}" for name, _ in members)
        systems = [ModelSystem(model, name + suffix, options) for name, model in named_models]
        lang = lang and metrics.resolve_target_language(lang)
        model_languages = get_common_languages(systems) if systems else LanguagePair("", lang or "")
        languages = model_languages._replace(target_lang=lang or model_languages.target_lang)
        for system in systems:
            system.check_scored_language(languages.target_lang)
        tokenize = tokenize or get_common_tokenizer(systems)
        bleu = metrics.create_bleu_metric(languages.target_lang, tokenize, lowercase)
        terms = glossary if isinstance(glossary, Glossary | None) else load_glossary(glossary, model_languages)

        outputs = [replace(test_sets.read_hypothesis(text, languages), name=name) for name, text in hypotheses]
        if corpus is not None:
            sources, targets = test_sets.load_test_corpus(corpus, languages)
        elif references:
            sources, targets = test_sets.load_test_files(source_text, [text for _, text in references], languages)
        else:
            model_paths = [system.path for system in systems if system.path]
            sources, targets = test_sets.load_common_test_set(model_paths, model_languages)
        input_texts = [*([sources] if systems or terms is not None else []), *outputs, *targets]
        metrics.check_line_counts(input_texts)
        input_checks.check_tab_columns(input_texts)
        input_checks.check_tokenization(outputs, targets, is_tokenizer_explicit=bool(tokenize))
        if not tokenize and bleu.tokenizer_signature == "13a":
            input_checks.check_reference_script(targets, languages.target_lang)

        for system in systems:
            outputs.append(system.translate_lines(sources.lines, terms, beam, batch_size))
            input_checks.warn_about_model_tokenization(outputs[-1].lines, targets)
        scores = metrics.score_systems(outputs, targets, bleu, confidence, compound_split)
        if terms is not None:
            language = languages.target_lang
            scores = [replace(x, **measure_term_use(terms, sources.lines, x.hypotheses, language)) for x in scores]
        return Evaluation(scores)
