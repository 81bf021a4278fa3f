"""Selects one direction of a model that translates several."""

from dataclasses import replace

from transformer.config import LanguagePair
from transformer.errors import UserError
from transformer.storage import TranslationModel
from transformer.text.languages import get_base_code


def select_direction(model: TranslationModel, direction: LanguagePair) -> TranslationModel:
    """The model with the languages of `direction`, and with its target language's tag if the tokenizer has one."""
    tag = model.tokenizer.find_language_tag(direction.target_lang)
    return replace(model, info=model.info.model_copy(update=direction._asdict() | {"language_tag": tag}))


def select_target_language(model: TranslationModel, language: str) -> TranslationModel:
    """If several of the model's directions have that target language, selects the first."""
    tokenizer, info = model.tokenizer, model.info
    if tag := tokenizer.find_language_tag(language):
        directions = info.directions or [(info.source_lang, tag)]
        for source_lang, target_lang in directions:
            if tokenizer.find_language_tag(target_lang) == tag:
                return select_direction(model, LanguagePair(source_lang, tag.strip("<>")))
    elif not tokenizer.language_tags and get_base_code(language) == get_base_code(info.target_lang):
        return model
    available = [target for _, target in info.directions] or sorted(tokenizer.language_tags) or [info.target_lang]
    raise UserError(f"The model has no target language {language!r}. It has {' '.join(dict.fromkeys(available))}.")


def get_selected_direction(model: TranslationModel, purpose: str) -> LanguagePair:
    """Refuses a model that has several target languages, none of which is selected. `purpose` starts the message."""
    if len(model.tokenizer.language_tags) > 1 and not model.info.language_tag:
        targets = ", ".join(dict.fromkeys(direction.target_lang for direction in list_directions(model)))
        raise UserError(f"{purpose} requires one target language. Set --target-lang to one of {targets}.")
    return LanguagePair(model.info.source_lang, model.info.target_lang)


def list_directions(model: TranslationModel) -> list[LanguagePair]:
    info, tags = model.info, model.tokenizer.language_tags
    if info.directions:
        return [LanguagePair(*direction) for direction in info.directions]
    if len(tags) > 1 and not info.language_tag:
        return [LanguagePair(info.source_lang, tag.strip("<>")) for tag in sorted(tags)]
    return [LanguagePair(info.source_lang, info.target_lang)]


def has_direction(model: TranslationModel, direction: LanguagePair) -> bool:
    """Regional variants and the spelling of the codes are ignored."""
    base_codes = list(map(get_base_code, direction))
    return any(list(map(get_base_code, candidate)) == base_codes for candidate in list_directions(model))
