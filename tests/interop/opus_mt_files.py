"""Writes small models in the file layouts of published OPUS-MT repositories, without transformers' serialization.

Current libraries write neither the old config keys and tensor names nor the defects of those repositories.
"""

import io
import json
import pickle
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch

from tests.interop.marian_models import write_tokenizer
from transformer.data.demo import generate_demo_pairs

D_MODEL, D_FF, LAYER_COUNT = 32, 48, 2
LAYOUTS = ("2020 bin", "2020 converted to safetensors", "tc-big bin", "tc-big safetensors")


@dataclass
class MockStorage:
    key: str
    element_count: int
    data: bytes


@dataclass
class MockTensor:
    """Pickles as a tensor does, with arguments that need not be valid."""

    storage: MockStorage
    shape: tuple
    strides: tuple
    offset: int = 0

    def __reduce__(self):
        arguments = (self.storage, self.offset, self.shape, self.strides, False, OrderedDict())
        return torch._utils._rebuild_tensor_v2, arguments


def serialize_legacy_checkpoint(mock_tensors, storage_keys=None):
    """Return the bytes that torch 1.5 saved for an fp32 state dict on a GPU."""
    buffer, storages = io.BytesIO(), {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if not isinstance(value, MockStorage):
                return None
            storages[value.key] = value
            return "storage", torch.FloatStorage, value.key, "cuda:0", value.element_count, None

    state_dict = OrderedDict(mock_tensors)
    state_dict._metadata = OrderedDict({"": {"version": 1}, "model": {"version": 1}})
    platform = {"protocol_version": 1001, "little_endian": True, "type_sizes": {"short": 2, "int": 4, "long": 4}}
    for value in (119547037146038801333356, 1001, platform, state_dict):
        Pickler(buffer, 2).dump(value)
    pickle.dump(sorted(storages) if storage_keys is None else storage_keys, buffer, 2)
    for key in sorted(storages):
        buffer.write((len(storages[key].data) // 4).to_bytes(8, "little") + storages[key].data)
    return buffer.getvalue()


def make_mock_tensor(tensor):
    storage = MockStorage(str(tensor.data_ptr()), tensor.numel(), tensor.numpy().tobytes())
    return MockTensor(storage, tuple(tensor.shape), tensor.stride())


def make_state_dict(vocab_size):
    """Return the tensors of the 2020 models: three names for the embedding, position embeddings, and no lm_head."""
    embedding = torch.randn(vocab_size, D_MODEL) / D_MODEL
    embedding[-1] = 0  # <pad>, which the converter appends
    angles = np.arange(512)[:, None] * 10000 ** -np.linspace(0, 1, D_MODEL // 2, endpoint=False)
    state_dict = {"final_logits_bias": 0.1 * torch.randn(1, vocab_size), "model.shared.weight": embedding}
    for stack, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        state_dict[f"model.{stack}.embed_tokens.weight"] = embedding
        state_dict[f"model.{stack}.embed_positions.weight"] = torch.tensor(
            np.hstack([np.sin(angles), np.cos(angles)]), dtype=torch.float32
        )
        shapes = {"fc1": (D_FF, D_MODEL), "fc2": (D_MODEL, D_FF), "final_layer_norm": (D_MODEL,)}
        for attention in attentions:
            shapes |= {f"{attention}.{name}_proj": (D_MODEL, D_MODEL) for name in ("k", "v", "q", "out")}
            shapes[f"{attention}_layer_norm"] = (D_MODEL,)
        for index in range(LAYER_COUNT):
            for module, shape in shapes.items():
                weight = torch.randn(shape) * shape[1] ** -0.5 if len(shape) == 2 else 1 + 0.1 * torch.randn(shape)
                state_dict[f"model.{stack}.layers.{index}.{module}.weight"] = weight
                state_dict[f"model.{stack}.layers.{index}.{module}.bias"] = 0.1 * torch.randn(shape[0])
    return state_dict


def make_config(vocab_size, eos_id, is_tc_big):
    """Return config.json. The 2020 keys are those of opus-mt-zh-en; the tc-big keys follow the 2022 converter."""
    pad_id = vocab_size - 1
    stack_settings = {"attention_heads": 4, "ffn_dim": D_FF, "layerdrop": 0.0, "layers": LAYER_COUNT}
    config = {
        **{f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in stack_settings.items()},
        "activation_dropout": 0.0,
        "architectures": ["MarianMTModel"],
        "attention_dropout": 0.0,
        "bad_words_ids": [[pad_id]],
        "bos_token_id": 0,
        "d_model": D_MODEL,
        "decoder_start_token_id": pad_id,
        "dropout": 0.1,
        "eos_token_id": eos_id,
        "init_std": 0.02,
        "is_encoder_decoder": True,
        "max_length": 512,
        "max_position_embeddings": 512,
        "model_type": "marian",
        "normalize_embedding": False,
        "num_hidden_layers": LAYER_COUNT,
        "pad_token_id": pad_id,
        "scale_embedding": True,
        "static_position_embeddings": True,
        "vocab_size": vocab_size,
    }
    if is_tc_big:
        return config | {
            "activation_function": "relu",
            "decoder_vocab_size": vocab_size,
            "forced_eos_token_id": eos_id,
            "num_beams": 4,
            "share_encoder_decoder_embeddings": True,
            "torch_dtype": "float16",
        }
    return config | {
        "activation_function": "swish",
        "add_bias_logits": False,
        "add_final_layer_norm": False,
        "classif_dropout": 0.0,
        "extra_pos_embeddings": vocab_size,
        "id2label": {str(index): f"LABEL_{index}" for index in range(3)},
        "label2id": {f"LABEL_{index}": index for index in range(3)},
        "normalize_before": False,
        "num_beams": 6,
    }


def write_opus_mt_model(directory, layout="2020 bin", language_tags=()):
    """Write a random model, and return the state dict of the Marian model that it represents."""
    is_tc_big = layout.startswith("tc-big")
    eos_id = 17 if is_tc_big else 0
    vocab_size = len(write_tokenizer(directory, generate_demo_pairs("train")[:300], 120, eos_id, 0, language_tags))
    (directory / "tokenizer_config.json").write_text('{"target_lang": "de", "source_lang": "en"}')
    (directory / "config.json").write_text(json.dumps(make_config(vocab_size, eos_id, is_tc_big), sort_keys=True))

    state_dict = make_state_dict(vocab_size)
    if is_tc_big:  # fp16, without position embeddings
        half_tensors = {tensor: tensor.half() for tensor in state_dict.values()}  # preserves shared storages
        state_dict = {name: half_tensors[tensor] for name, tensor in state_dict.items() if "positions" not in name}
    embedding = state_dict["model.shared.weight"]
    saved_tensors = state_dict | ({"lm_head.weight": 0.02 * torch.randn_like(embedding)} if is_tc_big else {})
    if layout.endswith("safetensors"):  # stores each storage under one name
        saved_tensors = {name: tensor for name, tensor in saved_tensors.items() if "embed_tokens" not in name}
        safetensors.torch.save_file(saved_tensors, directory / "model.safetensors", {"format": "pt"})
    elif is_tc_big:
        torch.save(saved_tensors, directory / "pytorch_model.bin")
    else:
        mock_tensors = {name: make_mock_tensor(tensor) for name, tensor in saved_tensors.items()}
        (directory / "pytorch_model.bin").write_bytes(serialize_legacy_checkpoint(mock_tensors))
    return state_dict | {"lm_head.weight": embedding}
