"""Builds MarianMTModel directories with transformers, in the same layout as OPUS-MT."""

import io
import json
from functools import cache

import sentencepiece
import torch
from transformers import MarianConfig, MarianMTModel, MarianTokenizer

from transformer.data.demo import generate_demo_pairs


@cache
def train_sentencepiece_model(sentences, vocab_size):
    model = io.BytesIO()
    options = {"vocab_size": vocab_size, "hard_vocab_limit": False, "bos_id": -1, "eos_id": -1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(sentences), model_writer=model, **options)
    return model.getvalue()


def write_tokenizer(directory, pairs, pieces_per_side, eos_id=0, vocab_size=0, language_tags=()):
    directory.mkdir()
    pieces = dict.fromkeys(["<unk>", *language_tags])
    for name, sentences in zip(("source.spm", "target.spm"), zip(*pairs, strict=True), strict=True):
        (directory / name).write_bytes(train_sentencepiece_model(sentences, pieces_per_side))
        model = sentencepiece.SentencePieceProcessor(model_file=str(directory / name))
        pieces |= dict.fromkeys(map(model.id_to_piece, range(len(model))))
    vocabulary = [*pieces, *(f"▁unused{i}" for i in range(vocab_size - len(pieces) - 2)), "<pad>"]
    vocabulary.insert(eos_id, "</s>")
    (directory / "vocab.json").write_text(json.dumps({piece: i for i, piece in enumerate(vocabulary)}))
    paths = (str(directory / name) for name in ("source.spm", "target.spm", "vocab.json"))
    tokenizer = MarianTokenizer(*paths, source_lang="en", target_lang="de")
    tokenizer.save_pretrained(directory)
    return tokenizer


def create_marian_model(tokenizer, d_model=32, layers=2, heads=4, activation="swish", **settings):
    stack_settings = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * d_model}
    config = MarianConfig(
        vocab_size=len(tokenizer),
        d_model=d_model,
        activation_function=activation,
        scale_embedding=True,
        max_position_embeddings=512,
        pad_token_id=tokenizer.pad_token_id,
        decoder_start_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        forced_eos_token_id=None,
        **{f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in stack_settings.items()},
        **settings,
    )
    return MarianMTModel(config)


@torch.no_grad()
def save_random_marian_model(
    directory, weights="safetensors", eos_id=0, vocab_size=0, language_tags=(), **architecture
):
    """Save a random model and return it with its tokenizer.

    Biases and LayerNorm parameters are randomized too, because their initial values would hide a wrong mapping.
    """
    tokenizer = write_tokenizer(directory, generate_demo_pairs("train")[:300], 120, eos_id, vocab_size, language_tags)
    model = create_marian_model(tokenizer, **architecture).eval()
    for name, tensor in [*model.named_parameters(), ("bias", model.final_logits_bias)]:
        if "embed_positions" not in name:
            std = 0.1 if tensor.dim() == 1 or name == "bias" else tensor.size(1) ** -0.5
            tensor += std * torch.randn_like(tensor)
    model.model.shared.weight[tokenizer.pad_token_id] = 0
    if weights == "fp16":
        model.half()
    model.save_pretrained(directory)
    if weights == "bin":
        (directory / "model.safetensors").unlink()
        torch.save(model.state_dict(), directory / "pytorch_model.bin")
    return MarianMTModel.from_pretrained(directory, dtype=torch.float32).eval(), tokenizer
