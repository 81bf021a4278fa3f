"""The models of one evaluation, of which only one is loaded at a time.

torch is imported only if there is a model, so that scoring hypothesis files does not wait for it.
"""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from transformer.config import LanguagePair
from transformer.errors import UserError
from transformer.evaluation.metrics import NamedLines
from transformer.text.glossary import Glossary
from transformer.text.languages import format_bcp47_tag, get_base_code

if TYPE_CHECKING:
    from transformer.translation.translator import Translator

logger = logging.getLogger(__name__)

type ModelPath = str | os.PathLike[str]
type Model = ModelPath | Translator

_UNDETERMINED_LANGUAGE = "und"


@dataclass(frozen=True)
class LoadOptions:
    """Arguments of `Translator.load`."""

    precision: str = "auto"
    device: str = "auto"
    target_lang: str | None = None
    ensemble: Sequence[ModelPath] = ()
    length_penalty: float | None = None


class ModelSystem:
    def __init__(self, model: Model, name: str, options: LoadOptions) -> None:
        """Loads and releases a saved model, so that an invalid one is reported before anything is translated."""
        from transformer.translation.translator import Translator

        self._model, self._options, self.name = model, options, name
        if isinstance(model, Translator):
            if names := [x.name for x in fields(options) if getattr(options, x.name) != x.default]:
                raise UserError(f"{names[0]} does not apply to a loaded Translator. Pass it to Translator.load.")
            self.path, self.info = None, model.model.info
        elif isinstance(model, str | os.PathLike):
            self.path = Path(model).expanduser()
            cpu_options = replace(options, precision="fp32", device="cpu")
            self.info = Translator.load(model, enforce_eager=True, **vars(cpu_options)).model.info
        else:
            raise TypeError(f"expected a path or a Translator as a model, got {type(model).__name__}")

    def describe_direction(self) -> str:
        return f"{self.name} translates {self.info.source_lang} to {self.info.target_lang}"

    def check_scored_language(self, lang: str) -> None:
        """--lang selects the references, but not the output of a model with several directions."""
        targets = list(dict.fromkeys(target for _, target in self.info.directions))
        if targets and lang == self.info.target_lang and lang not in targets:
            raise UserError(f"{self.name} translates into {', '.join(targets)}. Select one with --target-lang.")
        is_offered = any(_is_same_language(lang, target) for target in targets)
        if is_offered and not _is_same_language(lang, self.info.target_lang):
            raise UserError(f"{self.describe_direction()}, but --lang is {lang}. Add --target-lang {lang}.")

    def translate_lines(
        self, lines: list[str], glossary: Glossary | None, beam: int | None, batch_size: int | None
    ) -> NamedLines:
        from transformer.translation.translator import Translator

        logger.info(f"Translating {len(lines):,} lines with {self.name}.")
        translator = self._model
        if not isinstance(translator, Translator):
            translator = Translator.load(translator, glossary=glossary, **vars(self._options))
        return NamedLines(self.name, translator.translate(lines, beam, batch_size))


def _is_same_language(first: str, second: str) -> bool:
    """A code without a region or a script matches each of its variants."""
    first, second = format_bcp47_tag(first), format_bcp47_tag(second)
    return first in (second, get_base_code(second)) or second == get_base_code(first)


def get_common_languages(systems: Sequence[ModelSystem]) -> LanguagePair:
    """Refuses models that translate different directions. An imported model may not state its languages."""
    languages = []
    for key in LanguagePair._fields:
        known = [system for system in systems if getattr(system.info, key) != _UNDETERMINED_LANGUAGE] or systems
        # Two variants both match the bare code, so each model is compared with the most specific one.
        reference = max(known, key=lambda system: format_bcp47_tag(getattr(system.info, key)).count("-"))
        for system in known:
            if not _is_same_language(getattr(reference.info, key), getattr(system.info, key)):
                raise UserError(
                    f"{reference.describe_direction()}, but {system.describe_direction()}, so their scores are not "
                    "comparable. Evaluate them separately, or select one of a model's directions with --target-lang."
                )
        languages.append(getattr(known[0].info, key))
    return LanguagePair(*languages)


def get_common_tokenizer(systems: Sequence[ModelSystem]) -> str | None:
    """The models' decode.tokenize. One that sets none accepts that of the others."""
    names = {system.info.decode.tokenize: system.name for system in systems if system.info.decode.tokenize}
    if len(names) > 1:
        settings = ", ".join(f"{name} has {tokenize}" for tokenize, name in names.items())
        raise UserError(f"The models differ in decode.tokenize: {settings}. Select one with --tokenize.")
    return next(iter(names), None)
