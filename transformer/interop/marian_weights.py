"""Conversion between the state dict of `MarianMTModel` and the parameters of `Transformer`."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from transformer.model import Transformer
from transformer.storage import check_exportable, create_uninitialized_network, get_weights

logger = logging.getLogger(__name__)

# (pattern, replacement) pairs, applied in order, that convert a `Transformer` parameter name to Marian's.
_RENAME_RULES = [
    (r"^embedding\.", "model.shared."),
    (r"^generator\.bias", "final_logits_bias"),
    (r"^(encoder|decoder)\.", r"model.\1."),
    (r"around_feed_forward\.norm", "final_layer_norm"),
    (r"around_(\w+)\.norm", r"\1_layer_norm"),
    (r"self_attention", "self_attn"),
    (r"cross_attention", "encoder_attn"),
    (r"w_([qkv])", r"\1_proj"),
    (r"w_o", "out_proj"),
    (r"feed_forward\.w_", "fc"),
]
_SHARED_EMBEDDING_NAME = "model.shared.weight"
_EMBEDDING_NAMES = (_SHARED_EMBEDDING_NAME, "model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight")
_OUTPUT_PROJECTION_NAME = "lm_head.weight"
_OUTPUT_BIAS_NAME = "final_logits_bias"


def _get_marian_name(name: str) -> str:
    for pattern, replacement in _RENAME_RULES:
        name = re.sub(pattern, replacement, name)
    return name


def _make_channel_permutation(d_model: int) -> Tensor:
    """Return the `Transformer` channel index of each Marian channel, with shape (d_model,).

    Marian's positional encoding has all sines followed by all cosines; `Transformer` interleaves them.
    """
    return torch.cat([torch.arange(0, d_model, 2), torch.arange(1, d_model, 2)])


def _permute_channels(name: str, tensor: Tensor, permutation: Tensor) -> Tensor:
    """Permute the residual-stream dimension, if any, of the `Transformer` parameter `name`.

    `permutation` has shape (d_model,). Applying it to every parameter leaves the logits unchanged.
    """
    if re.search(r"(embedding|w_[qkv1])\.weight", name):  # (*, d_model)
        return tensor[:, permutation]
    if re.search(r"(w_[o2]|norm)\.", name):  # (d_model, *) or (d_model,)
        return tensor[permutation]
    return tensor


def export_state_dict(network: Transformer) -> dict[str, Tensor]:
    check_exportable(network, "MarianMTModel")
    permutation = _make_channel_permutation(network.d_model)
    state_dict = {
        _get_marian_name(name): _permute_channels(name, tensor, permutation)
        for name, tensor in get_weights(network).items()
    }
    bias = state_dict.get(_OUTPUT_BIAS_NAME, torch.zeros(network.embedding.num_embeddings))
    return state_dict | {_OUTPUT_BIAS_NAME: bias[None]}


def import_state_dict(state_dict: Mapping[str, Tensor], architecture: Mapping[str, Any]) -> Transformer:
    """Return `Transformer(**architecture)` with the weights of a Marian `state_dict`.

    Raise KeyError for a missing tensor, and ValueError for one that is unexpected or invalid.
    """
    remaining = dict(state_dict)
    remaining[_SHARED_EMBEDDING_NAME] = embedding = _pop_tied_embedding(remaining)
    _check_architecture(remaining, architecture)
    remaining[_OUTPUT_BIAS_NAME] = remaining.get(_OUTPUT_BIAS_NAME, torch.zeros(len(embedding))).flatten()
    network = create_uninitialized_network(architecture)

    permutation = _make_channel_permutation(network.d_model)
    for stack in ("encoder", "decoder"):
        name = f"model.{stack}.embed_positions.weight"
        if (encodings := remaining.pop(name, None)) is not None:
            _check_shape(name, encodings, (*encodings.shape[:1], network.d_model))
            sinusoids = network.positional_encoding(torch.zeros(encodings.shape))[:, permutation]
            if not torch.allclose(encodings.float(), sinusoids, atol=5e-3):  # the tolerance allows for fp16 weights
                raise ValueError(f"{name} is not the standard sinusoidal positional encoding.")

    inverse_permutation = permutation.argsort()
    for name, parameter in get_weights(network).items():
        marian_name = _get_marian_name(name)
        tensor = remaining.pop(marian_name)
        _check_shape(marian_name, tensor, tuple(parameter.shape))  # permuting would truncate an oversized tensor
        _check_finite(marian_name, tensor)
        parameter.copy_(_permute_channels(name, tensor, inverse_permutation))
    if remaining:
        raise ValueError(f"the state dict has unexpected tensors, such as {min(remaining)}.")
    return network


def _pop_tied_embedding(state_dict: dict[str, Tensor]) -> Tensor:
    """Remove every copy of the embedding matrix, and return one. Which copies a file has depends on its writer."""
    names = [name for name in (*_EMBEDDING_NAMES, _OUTPUT_PROJECTION_NAME) if name in state_dict]
    embedding_name, *other_names = names or [_SHARED_EMBEDDING_NAME]
    embedding = state_dict.pop(embedding_name)
    _check_finite(embedding_name, embedding)
    for name in other_names:
        tensor = state_dict.pop(name)
        if torch.equal(tensor, embedding):
            continue
        if name != _OUTPUT_PROJECTION_NAME or tensor.shape != embedding.shape:
            raise ValueError(f"{name} is not tied to {embedding_name}, although config.json specifies tied embeddings.")
        # The converter in transformers used to replace the embedding, and leave lm_head at its random initialization.
        logger.warning(
            f"Ignoring {name}: it differs from {embedding_name}, although config.json specifies tied embeddings. "
            "The output projection uses the shared embedding, as Marian does."
        )
    return embedding


def _check_architecture(state_dict: Mapping[str, Tensor], architecture: Mapping[str, Any]) -> None:
    """Check the sizes in `architecture` against the tensors, before a network of that size is allocated."""
    d_model = architecture["d_model"]
    _check_shape(_SHARED_EMBEDDING_NAME, state_dict[_SHARED_EMBEDDING_NAME], (architecture["vocab_size"], d_model))
    for stack in ("encoder", "decoder"):
        for index in range(architecture[f"{stack}_layers"]):
            for linear, output_size in (("self_attn.q_proj", d_model), ("fc1", architecture["d_ff"])):
                name = f"model.{stack}.layers.{index}.{linear}.weight"
                _check_shape(name, state_dict[name], (output_size, d_model))


def _check_shape(name: str, tensor: Tensor, expected_shape: tuple[int, ...]) -> None:
    if tensor.shape != expected_shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but config.json specifies {expected_shape}.")


def _check_finite(name: str, tensor: Tensor) -> None:
    if not tensor.sum(dtype=torch.float32).isfinite():
        raise ValueError(f"{name} contains NaN or infinite values.")
