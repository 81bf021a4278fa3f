"""A conventional nn.Transformer training loop: padded, length-bucketed batches, autocast and fused Adam.

throughput.py runs it as `torch_baseline.py CONFIG [KEY=VALUE ...]`. It prints target tokens per second. A third of the
steps are an untimed warm-up.
"""

import sys
import time

import numpy as np
import torch
from torch import nn

from transformer import PositionalEncoding
from transformer.config import load_config
from transformer.data.prepare import CorpusSet, prepare_data
from transformer.data.sampler import split_micro_batches
from transformer.data.token_store import Indices, TokenStore

PAD_ID = 0


def select_batches(store: TokenStore, batch_tokens: int, batch_count: int) -> list[Indices]:
    """Return length-bucketed batches of about `batch_tokens` target tokens, evenly spaced from shortest to longest."""
    pair_indices = np.arange(len(store))
    # split_micro_batches counts the longer side of each pair, but batch_tokens counts the target side.
    longer_side_ratio = (store.lengths.max(axis=1) + 1).sum() / store.count_target_tokens(pair_indices).sum()
    sorted_batches = split_micro_batches(store, pair_indices, round(longer_side_ratio * batch_tokens))
    return [sorted_batches[int((index + 0.5) * len(sorted_batches) / batch_count)] for index in range(batch_count)]


def main() -> None:
    config = load_config(sys.argv[1], sys.argv[2:])
    data = prepare_data(CorpusSet(config.data))
    store, tokenizer = data.train, data.tokenizer
    d_model, device = config.model.d_model, torch.device(config.train.device)
    network = nn.Transformer(
        d_model,
        config.model.num_heads,
        config.model.encoder_layers,
        config.model.decoder_layers,
        config.model.d_ff,
        batch_first=True,
    )
    for module in network.modules():  # the paper has no dropout on attention weights or feed-forward activations
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0
        if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            module.dropout = nn.Identity()
    embedding = nn.Embedding(len(tokenizer), d_model)
    positional_encoding, dropout = PositionalEncoding(d_model), nn.Dropout(0.1)
    nn.init.normal_(embedding.weight, std=d_model**-0.5)
    parameters = list(nn.ModuleList([network, embedding]).to(device).parameters())
    optimizer = torch.optim.Adam(parameters, 1e-4, fused=True)

    def pad_sequences(offsets: Indices, lengths: Indices) -> torch.Tensor:
        rows = np.zeros((len(offsets), lengths.max() + 2), dtype=np.int64)
        for row, offset, length in zip(rows, offsets, lengths, strict=True):
            row[: length + 2] = [tokenizer.bos_id, *store.tokens[offset : offset + length].tolist(), tokenizer.eos_id]
        return torch.from_numpy(rows).to(device, non_blocking=True)

    def embed_tokens(tokens: torch.Tensor) -> torch.Tensor:
        return dropout(positional_encoding(embedding(tokens) * d_model**0.5))

    def run_step(pair_indices: Indices) -> None:
        offsets = store.starts[pair_indices]
        source_lengths, target_lengths = store.lengths[pair_indices].T
        source = pad_sequences(offsets, source_lengths)[:, 1:]  # the encoder input has no BOS
        target = pad_sequences(offsets + source_lengths, target_lengths)
        causal_mask = nn.Transformer.generate_square_subsequent_mask(target.size(1) - 1, device)
        padding_mask = source == PAD_ID
        masks = {"tgt_mask": causal_mask, "src_key_padding_mask": padding_mask, "memory_key_padding_mask": padding_mask}
        with torch.autocast(device.type, torch.bfloat16, enabled=config.train.precision == "bf16"):
            encoder_input, decoder_input = embed_tokens(source), embed_tokens(target[:, :-1])
            decoder_output = network(encoder_input, decoder_input, tgt_is_causal=True, **masks)
            logits = decoder_output.flatten(0, 1) @ embedding.weight.T
            labels = target[:, 1:].flatten()
            loss = nn.functional.cross_entropy(logits, labels, ignore_index=PAD_ID, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    def time_steps(batches: list[Indices]) -> float:
        start_time = time.perf_counter()
        for pair_indices in batches:
            run_step(pair_indices)
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start_time

    batches = select_batches(store, config.train.batch_tokens, config.train.max_steps)
    time_steps(batches[1::3])  # warm-up
    del batches[1::3]
    token_count = store.count_target_tokens(np.concatenate(batches)).sum()
    print(token_count / time_steps(batches))


if __name__ == "__main__":
    main()
