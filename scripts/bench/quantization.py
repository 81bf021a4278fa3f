"""The BLEU cost of int8 quantization for a model with a long training run, whose activations have large outliers.

T5 translates English to German, but this toolkit does not implement its architecture. So transformers runs the model,
and each linear layer is replaced by the ONNX backend's int8 version. Attention stays in fp32. Decoding is greedy.
"""

import argparse
from collections.abc import Callable
from itertools import batched
from pathlib import Path

import numpy as np
import sacrebleu
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoTokenizer, T5ForConditionalGeneration

from transformer.data.lines import read_lines
from transformer.decoding.onnx.graph_builder import GraphBuilder
from transformer.decoding.onnx.tracer import RowAxis, TensorProxy

MODEL_NAME = "google-t5/t5-small"


def quantize_linear(layer: nn.Linear, follows_relu: bool) -> Callable[[Tensor], Tensor]:
    """Return a replacement for `layer.forward` that runs in int8 in ONNX Runtime."""
    builder = GraphBuilder()
    input_proxy = TensorProxy(builder.add_input("x"), RowAxis(int8=True), [layer.in_features])
    output_value = layer(F.relu(input_proxy) if follows_relu else input_proxy).value
    session = builder.extract_graph({output_value: np.float32}).create_session(torch.get_num_threads())

    def forward(x: Tensor) -> Tensor:
        [output] = session.run(None, {"x": x.flatten(0, -2).numpy()})
        return torch.from_numpy(output).unflatten(0, x.shape[:-1])

    return forward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("reference", type=Path)
    args = parser.parse_args()
    pairs = zip(read_lines(args.source), read_lines(args.reference), strict=True)
    sorted_pairs = sorted(pairs, key=lambda pair: len(pair[0]))
    sources, references = zip(*sorted_pairs, strict=True)
    model = T5ForConditionalGeneration.from_pretrained(MODEL_NAME).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)

    def compute_bleu() -> float:
        translations = []
        for lines in batched(sources, 64):
            prompts = [f"translate English to German: {line}" for line in lines]
            batch = tokenizer(prompts, padding=True, return_tensors="pt")
            output_ids = model.generate(**batch, num_beams=1, max_new_tokens=2 * batch["input_ids"].size(1))
            translations += tokenizer.batch_decode(output_ids, skip_special_tokens=True)
        return sacrebleu.corpus_bleu(translations, [references]).score

    print(f"fp32: BLEU {compute_bleu():.2f}", flush=True)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            module.forward = quantize_linear(module, follows_relu=name.endswith(".wo"))
    print(f"int8: BLEU {compute_bleu():.2f}")


if __name__ == "__main__":
    main()
