"""Checks that models can form an ensemble, and joins them."""

from dataclasses import replace

from transformer.errors import UserError
from transformer.storage import TranslationModel
from transformer.text.tokenizer import Tokenizer
from transformer.translation.directions import list_directions


def _describe_directions(model: TranslationModel) -> str:
    """Of the directions that can be used: once a target language is selected, only those into it."""
    directions = (
        x for x in list_directions(model) if not model.info.language_tag or x.target_lang == model.info.target_lang
    )
    return ", ".join(sorted(map(str, directions)))


def _list_vocabulary(tokenizer: Tokenizer) -> tuple[list[str], list[int]]:
    """The meaning of each token id. Unlike the fingerprint, it does not depend on the corpus statistics."""
    special_ids = [tokenizer.pad_id, tokenizer.unk_id, tokenizer.bos_id, tokenizer.eos_id]
    return list(map(tokenizer.get_piece, range(len(tokenizer)))), special_ids


def add_ensemble_member(model: TranslationModel, member: TranslationModel, member_name: str) -> TranslationModel:
    """`model` with the network of `member` added. It keeps its own settings and shortlist."""
    if _describe_directions(member) != _describe_directions(model):
        raise UserError(
            f"The ensemble member {member_name} translates {_describe_directions(member)}, but the first model "
            f"translates {_describe_directions(model)}. All members must have the same languages and one tokenizer."
        )
    if _list_vocabulary(member.tokenizer) != _list_vocabulary(model.tokenizer):
        raise UserError(
            f"The ensemble member {member_name} has a different tokenizer from the first model. Runs share a tokenizer "
            "if they have the same corpus and `data` settings, or if they set data.tokenizer=RUN to the first run."
        )
    max_source_length = min(model.info.max_source_length, member.info.max_source_length)
    info = model.info.model_copy(update={"max_source_length": max_source_length})
    return replace(model, info=info, extra_networks=(*model.extra_networks, *member.networks))
