"""Import and export of transformers' `MarianMTModel` directories, the format in which OPUS-MT is published."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import safetensors.torch

from transformer import files
from transformer.config import validate_section
from transformer.errors import UserError
from transformer.interop.checkpoint import read_state_dict
from transformer.interop.marian_weights import export_state_dict, import_state_dict
from transformer.storage import ModelInfo, TranslationModel
from transformer.text.tokenizer import JointTokenizer, MappedTokenizer

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
CONFIG_AND_TOKENIZER_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "vocab.json",
    "source.spm",
    "target.spm",
)

_REQUIRED_FILES = ("config.json", "vocab.json", "source.spm", "target.spm")
_LANGUAGE_KEYS = ("directions", "language_tag")  # of ModelInfo; our export adds them to tokenizer_config.json
_MAX_SOURCE_LENGTH = 128  # the config omits the training sequence lengths; OPUS-MT was trained on single sentences
_MAX_POSITIONS = 1024
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "silu": "silu", "swish": "silu"}
_SHARED_KEYS = ("vocab_size", "encoder_layers", "decoder_layers", "d_model")  # named identically in both configs
# Settings that affect the model's output, as key: (the only supported value, the default if the key is absent).
_FIXED_SETTINGS = {
    "scale_embedding": (True, False),
    "share_encoder_decoder_embeddings": (True, True),
    "tie_word_embeddings": (True, True),
    "static_position_embeddings": (True, True),
    "normalize_before": (False, False),
    "normalize_embedding": (False, False),
    "add_final_layer_norm": (False, False),
    "separate_vocabs": (False, False),
    "forced_bos_token_id": (None, None),
    "no_repeat_ngram_size": (0, 0),
    "repetition_penalty": (1, 1),
}


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def is_marian_directory(directory: Path) -> bool:
    return (directory / "source.spm").exists()


def find_missing_files(file_names: Collection[str]) -> list[str]:
    """Return the files that a model requires and that are not in `file_names`."""
    missing_files = [name for name in _REQUIRED_FILES if name not in file_names]
    if not any(name in file_names for name in WEIGHT_FILES):
        missing_files.append(" or ".join(WEIGHT_FILES))
    return missing_files


def load_marian(directory: Path, source_lang: str | None = None, target_lang: str | None = None) -> TranslationModel:
    file_names = [name for name in (*_REQUIRED_FILES, *WEIGHT_FILES) if (directory / name).exists()]
    if missing_files := find_missing_files(file_names):
        raise UserError(f"{directory} is not a complete MarianMTModel directory: missing {', '.join(missing_files)}.")
    try:
        settings: dict[str, Any] = {}
        for name in ("tokenizer_config.json", "config.json", "generation_config.json"):
            settings |= {key: value for key, value in _read_json(directory / name).items() if value is not None}
        architecture = _convert_architecture(settings)
        tokenizer = _load_tokenizer(directory, settings)
        weights_path = directory / next(name for name in WEIGHT_FILES if name in file_names)
        network = import_state_dict(read_state_dict(weights_path), architecture)
    except KeyError as error:
        raise UserError(f"Cannot import {directory}: missing key {error}.") from None
    except (ValueError, TypeError, RuntimeError) as error:
        first_line = str(error).partition("\n")[0]
        raise UserError(f"Cannot import {directory}: {first_line}") from None
    decode_values = {"beam": settings.get("num_beams", 4), "length_penalty": settings.get("length_penalty", 1)}
    info_values = {
        "source_lang": source_lang or str(settings.get("source_lang", "und")),
        "target_lang": target_lang or str(settings.get("target_lang", "und")),
        "max_source_length": _MAX_SOURCE_LENGTH,
        "decode": decode_values,
    }
    info_values |= {key: settings[key] for key in _LANGUAGE_KEYS if key in settings}
    info = validate_section(ModelInfo, info_values, str(directory))
    return TranslationModel(network, tokenizer, info)


def _convert_architecture(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `Transformer` for a Marian config. Raise ValueError for an unsupported setting."""
    constraints: dict[str, tuple[Any, Any]] = {  # key: (actual value, supported value)
        key: (settings.get(key, default), supported) for key, (supported, default) in _FIXED_SETTINGS.items()
    }
    vocab_size = settings["vocab_size"]
    constraints["model_type"] = settings.get("model_type"), "marian"
    constraints["decoder_vocab_size"] = settings.get("decoder_vocab_size", vocab_size), vocab_size
    for key in ("ffn_dim", "attention_heads"):
        constraints[f"decoder_{key}"] = settings[f"decoder_{key}"], settings[f"encoder_{key}"]
    for key, (actual, supported) in constraints.items():
        if actual != supported:
            raise ValueError(f"{key} is {actual}, but only {supported} is supported.")
    if (activation := settings["activation_function"]) not in _ACTIVATIONS:
        raise ValueError(f"activation_function is {activation}, but only {', '.join(_ACTIVATIONS)} are supported.")
    return {
        **{key: settings[key] for key in _SHARED_KEYS},
        "num_heads": settings["encoder_attention_heads"],
        "d_ff": settings["encoder_ffn_dim"],
        "dropout": settings.get("dropout", 0.1),
        "activation": _ACTIVATIONS[activation],
        "output_bias": True,
        "pad_id": settings["pad_token_id"],
    }


def _load_tokenizer(directory: Path, settings: dict[str, Any]) -> MappedTokenizer:
    piece_to_id = _read_json(directory / "vocab.json")
    vocab_size = settings["vocab_size"]
    if len(piece_to_id) != vocab_size or sorted(piece_to_id.values()) != list(range(vocab_size)):
        raise ValueError(f"vocab.json must contain each id below vocab_size ({vocab_size}) exactly once.")
    eos_setting = settings["eos_token_id"]
    eos_ids = eos_setting if isinstance(eos_setting, list) else [eos_setting]
    if eos_ids != [piece_to_id["</s>"]]:
        raise ValueError(f"eos_token_id is {eos_setting}, but </s> has id {piece_to_id['</s>']} in vocab.json.")
    vocabulary = {
        "pad_id": settings["pad_token_id"],
        "unk_id": piece_to_id["<unk>"],
        "bos_id": settings["decoder_start_token_id"],
        "eos_id": piece_to_id["</s>"],
        "pieces": sorted(piece_to_id, key=piece_to_id.__getitem__),
    }
    contents = (
        (directory / "source.spm").read_bytes(),
        (directory / "target.spm").read_bytes(),
        json.dumps(vocabulary).encode(),
    )
    tokenizer = MappedTokenizer(dict(zip(MappedTokenizer.FILE_NAMES, contents, strict=True)))
    banned_sequences = [[token_id] for token_id in tokenizer.banned_ids]
    if any(sequence not in banned_sequences for sequence in settings.get("bad_words_ids", [])):
        raise ValueError("bad_words_ids contains non-special tokens, which is not supported.")
    return tokenizer


def save_marian(model: TranslationModel, directory: Path, model_card: str) -> None:
    architecture, tokenizer, info = model.network.arguments, model.tokenizer, model.info
    if architecture["pre_norm"]:
        raise UserError(
            "MarianMTModel supports only post-norm layers, but this model has model.pre_norm=true. "
            "Use --format ctranslate2, or train with model.pre_norm=false."
        )
    weights = export_state_dict(model.network)
    special_token_ids = {
        "pad_token_id": tokenizer.pad_id,
        "decoder_start_token_id": tokenizer.bos_id,
        "eos_token_id": tokenizer.eos_id,
        "forced_eos_token_id": tokenizer.eos_id,
    }
    json_files = {
        "config.json": {
            "model_type": "marian",
            "architectures": ["MarianMTModel"],
            **{key: architecture[key] for key in (*_SHARED_KEYS, "dropout")},
            **{f"{stack}_attention_heads": architecture["num_heads"] for stack in ("encoder", "decoder")},
            **{f"{stack}_ffn_dim": architecture["d_ff"] for stack in ("encoder", "decoder")},
            "activation_function": architecture["activation"],
            "scale_embedding": True,
            "max_position_embeddings": _MAX_POSITIONS,
            **special_token_ids,
        },
        "generation_config.json": {
            "num_beams": info.decode.beam,
            **({"length_penalty": info.decode.length_penalty, "early_stopping": True} if info.decode.beam > 1 else {}),
            "max_length": _MAX_POSITIONS,
            "bad_words_ids": [[token_id] for token_id in tokenizer.banned_ids],
            "renormalize_logits": True,
            **special_token_ids,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "MarianTokenizer",
            "source_lang": info.source_lang,
            "target_lang": info.target_lang,
            **info.model_dump(include=set(_LANGUAGE_KEYS)),
            "bos_token": tokenizer.get_piece(tokenizer.bos_id),
            "model_max_length": _MAX_POSITIONS,
        },
        "vocab.json": {tokenizer.get_piece(token_id): token_id for token_id in range(len(tokenizer))},
    }
    with files.create_directory_atomically(directory) as temporary_path:
        (temporary_path / "model.safetensors").write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
        (temporary_path / "README.md").write_text(model_card, encoding="utf-8")
        for name, content in json_files.items():
            (temporary_path / name).write_text(json.dumps(content, indent=2))
        for name, native_name in [
            ("source.spm", MappedTokenizer.SOURCE_MODEL_FILE),
            ("target.spm", MappedTokenizer.TARGET_MODEL_FILE),
        ]:
            sentencepiece_model = tokenizer.files.get(native_name) or tokenizer.files[JointTokenizer.MODEL_FILE]
            (temporary_path / name).write_bytes(sentencepiece_model)
