"""Export to CTranslate2 through its `TransformerSpec` API."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from transformer import files
from transformer.data.shortlist import Shortlist
from transformer.errors import UserError
from transformer.model import DecoderLayer
from transformer.storage import TranslationModel, check_exportable

_MAX_POSITIONS = 2048
_BANNED_TOKEN_BIAS = -1e4  # low enough that the token is never generated, but finite in fp16
# Per source token. CTranslate2 scores the union of the candidates of all source tokens in a batch.
_MAX_VMAP_CANDIDATES = 12


def _set_linear(spec: Any, *linears: nn.Linear) -> None:
    """Fuse `linears` along the output dimension, as CTranslate2 does for projections of the same input."""
    spec.weight = torch.cat([linear.weight for linear in linears]).numpy()
    spec.bias = torch.cat([linear.bias for linear in linears]).numpy()


def _set_norm(spec: Any, norm: Any) -> None:
    spec.gamma, spec.beta = norm.weight.detach().numpy(), norm.bias.detach().numpy()


def _set_layer(spec: Any, layer: Any) -> None:
    attention = layer.self_attention
    _set_linear(spec.self_attention.linear[0], attention.w_q, attention.w_k, attention.w_v)
    _set_linear(spec.self_attention.linear[1], attention.w_o)
    _set_norm(spec.self_attention.layer_norm, layer.around_self_attention.norm)
    if isinstance(layer, DecoderLayer):
        attention = layer.cross_attention
        _set_linear(spec.attention.linear[0], attention.w_q)
        _set_linear(spec.attention.linear[1], attention.w_k, attention.w_v)
        _set_linear(spec.attention.linear[2], attention.w_o)
        _set_norm(spec.attention.layer_norm, layer.around_cross_attention.norm)
    _set_linear(spec.ffn.linear_0, layer.feed_forward.w_1)
    _set_linear(spec.ffn.linear_1, layer.feed_forward.w_2)
    _set_norm(spec.ffn.layer_norm, layer.around_feed_forward.norm)


def _format_vocabulary_map(shortlist: Shortlist, pieces: list[str]) -> str:
    """Return the text of vmap.txt: one line per source piece, followed by its candidate target pieces.

    The line with an empty source lists the pieces that are always candidates.
    """
    candidate_rows = [shortlist.common, *shortlist.companions[:, :_MAX_VMAP_CANDIDATES]]
    lines = []
    for source_piece, candidate_ids in zip(["", *pieces], candidate_rows, strict=True):
        candidates = " ".join(pieces[token_id] for token_id in candidate_ids.tolist())
        lines.append(f"{source_piece}\t{candidates}\n")
    return "".join(lines)


@torch.no_grad()
def save_ctranslate2(model: TranslationModel, output_directory: Path) -> None:
    check_exportable(model.network, "CTranslate2")
    try:
        from ctranslate2.specs import Activation, TransformerSpec
    except ImportError:
        raise UserError("--format ctranslate2 requires the ctranslate2 package: pip install ctranslate2") from None

    network, tokenizer, architecture = model.network, model.tokenizer, model.network.arguments
    activations = {"relu": Activation.RELU, "gelu": Activation.GELU, "silu": Activation.SWISH}
    spec = TransformerSpec.from_config(
        (architecture["encoder_layers"], architecture["decoder_layers"]),
        architecture["num_heads"],
        pre_norm=architecture["pre_norm"],
        activation=activations[architecture["activation"]],
    )

    embedding = network.embedding.weight.detach().numpy()
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = spec.decoder.projection.weight = embedding
    bias = network.generator.bias if architecture["output_bias"] else torch.zeros(len(tokenizer))
    spec.decoder.projection.bias = bias.index_fill(0, torch.tensor(tokenizer.banned_ids), _BANNED_TOKEN_BIAS).numpy()
    positional_encodings = network.positional_encoding(torch.zeros(_MAX_POSITIONS, network.d_model)).numpy()
    stacks: list[tuple[Any, Any]] = [(spec.encoder, network.encoder), (spec.decoder, network.decoder)]
    for stack_spec, stack in stacks:
        # CTranslate2's default encodings concatenate the sines and cosines; this model interleaves them.
        stack_spec.position_encodings.encodings = positional_encodings
        if architecture["pre_norm"]:
            _set_norm(stack_spec.layer_norm, stack.norm)
        for layer_spec, layer in zip(stack_spec.layer, stack.layers, strict=True):
            _set_layer(layer_spec, layer)

    pieces = list(map(tokenizer.get_piece, range(len(tokenizer))))
    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    spec.config.bos_token = spec.config.decoder_start_token = pieces[tokenizer.bos_id]
    spec.config.add_source_eos = True
    spec.config.layer_norm_epsilon = nn.LayerNorm(1).eps
    spec.validate()
    spec.optimize()
    with files.create_directory_atomically(output_directory) as temporary_path:
        spec.save(str(temporary_path))
        if model.shortlist:
            (temporary_path / "vmap.txt").write_bytes(_format_vocabulary_map(model.shortlist, pieces).encode())
        for name, content in tokenizer.files.items():
            if name.endswith(".model"):
                (temporary_path / name).write_bytes(content)
