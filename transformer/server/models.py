"""The loaded translation directions, and language detection among them."""

from collections.abc import Iterable
from pathlib import Path

import babel
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from transformer.decoding.factory import BackendOptions
from transformer.errors import UserError
from transformer.server.batcher import BatchingBackend
from transformer.server.metrics import Metrics
from transformer.server.schemas import Detection, Language
from transformer.text.languages import find_language_indices, format_bcp47_tag, get_base_code
from transformer.translation.directions import list_directions, select_direction
from transformer.translation.resources import load_glossary, load_memory
from transformer.translation.translator import Translator

_MAX_DETECTED_CHARACTERS = 5000
# Text that is detected as the target language is returned untranslated, so that needs more evidence.
_MIN_TARGET_CONFIDENCE = 90


def load_translators(
    paths: Iterable[Path], options: BackendOptions, glossary: str | None, memory: str | None, metrics: Metrics
) -> list[Translator]:
    """One for each direction. The target languages of a model share its backend."""
    translators = []
    for path in paths:
        loaded = Translator.load(path, options.precision, options.device)
        backend = BatchingBackend(loaded.backend, metrics.round_sentences.observe)
        directions = list_directions(loaded.model)
        for languages in directions:
            model = select_direction(loaded.model, languages) if len(directions) > 1 else loaded.model
            terms = load_glossary(glossary, languages) if glossary else None
            translator = Translator(model, True, backend, terms, load_memory(memory, languages) if memory else None)
            translator.pipeline.fix_target_language(model.info.language_tag)  # text must not override a request
            translators.append(translator)
    return translators


class ModelRegistry:
    """Languages are identified by BCP 47 tags."""

    def __init__(self, translators: Iterable[Translator]) -> None:
        self.translators: dict[tuple[str, str], Translator] = {}
        for translator in translators:
            info = translator.model.info
            source, target = map(format_bcp47_tag, (info.source_lang, info.target_lang))
            if (source, target) in self.translators:
                raise UserError(f"Two models translate {source} to {target}. Serve one model for each direction.")
            self.translators[source, target] = translator
        self.codes = list(dict.fromkeys(code for pair in self.translators for code in pair))
        self.identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
        self.detectable_codes = [code for code in self.codes if get_base_code(code) in self.identifier.labels]
        if self.detectable_codes:
            self.identifier.set_languages(list(map(get_base_code, self.detectable_codes)))

    def list_languages(self) -> list[Language]:
        names = babel.Locale("en").languages
        return [
            Language(
                code=code,
                name=names.get(code.replace("-", "_")) or names.get(get_base_code(code), code),
                targets=[target for source, target in self.translators if source == code],
            )
            for code in self.codes
        ]

    def resolve_code(self, language: str) -> str:
        """Accepts another spelling, or a variant that does not conflict: "EN", "eng" or "en-US" for "en"."""
        indices = find_language_indices(self.codes, language, "")
        if not indices:
            raise UserError(f"{language} is not supported. The languages are {', '.join(self.codes)}.")
        return self.codes[indices[0]]

    def get_translator(self, source: str, target: str) -> Translator | None:
        """None if the languages are equal."""
        if source != target and (source, target) not in self.translators:
            directions = ", ".join(" to ".join(pair) for pair in self.translators)
            raise UserError(f"No model translates {source} to {target}. The directions are {directions}.")
        return self.translators.get((source, target))

    def detect_languages(self, texts: Iterable[str]) -> list[Detection]:
        """All loaded languages, the most probable first. One that the detector does not know has confidence 0."""
        text = " ".join(texts)[:_MAX_DETECTED_CHARACTERS]
        probabilities = dict(self.identifier.rank(text)) if self.detectable_codes else {}
        detections = [
            Detection(language=code, confidence=round(100 * probabilities.get(get_base_code(code), 0), 1))
            for code in self.codes
        ]
        return sorted(detections, key=lambda detection: -detection.confidence)

    def detect_source(self, texts: Iterable[str], target: str) -> Detection:
        sources = {source for source, other in self.translators if other == target}
        if undetectable := sources.difference(self.detectable_codes):
            raise UserError(f"source=auto cannot detect {', '.join(sorted(undetectable))}. Set source.")
        detections = self.detect_languages(texts)
        if detections[0].confidence >= _MIN_TARGET_CONFIDENCE:
            return detections[0]
        return next((detection for detection in detections if detection.language in sources), detections[0])
