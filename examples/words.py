"""What the two examples share: a word vocabulary, the ends of a model, a training loop and a baseline."""

import math
import random
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from transformer import PositionalEncoding

PAD, UNKNOWN, START, END, MASK = range(5)
D_MODEL = 128


class Text:
    """A file's lines as word ids. Every twentieth line is held out."""

    def __init__(self, path: str) -> None:
        lines = [
            self.split(line)[:60] for line in Path(path).read_text(encoding="utf-8-sig").split("\n") if line.strip()
        ]
        train = [line for number, line in enumerate(lines) if number % 20]
        common = Counter(word for line in train for word in line).most_common(3000)
        self.words = ["<pad>", "<unknown>", "<start>", "<end>", "_", *(word for word, _ in common if word != "_")]
        self.ids = {word: i for i, word in enumerate(self.words)}
        self.train, self.held_out = list(map(self.encode, train)), list(map(self.encode, lines[::20]))

    @staticmethod
    def split(line: str) -> list[str]:
        return re.findall(r"\w+|\S", line.lower())

    def encode(self, words: list[str]) -> list[int]:
        return [START, *(self.ids.get(word, UNKNOWN) for word in words), END]


class WordModel(nn.Module):
    """Embeddings below a stack of layers, and the same matrix above it."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, D_MODEL)
        self.positional_encoding = PositionalEncoding(D_MODEL)
        self.generator = nn.Linear(D_MODEL, vocabulary)
        self.generator.weight = nn.init.normal_(self.embedding.weight, std=D_MODEL**-0.5)

    def embed(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        return self.positional_encoding(self.embedding(tokens) * math.sqrt(D_MODEL), positions)


def learn(model: WordModel, text: Text, predict: Callable[[Tensor], tuple[Tensor, Tensor]], steps: int) -> None:
    """`predict` turns padded lines (batch, length) into logits (predictions, vocabulary) and their right answers."""

    def padded(lines: list[list[int]]) -> Tensor:
        return nn.utils.rnn.pad_sequence(list(map(torch.tensor, lines)), batch_first=True, padding_value=PAD)

    optimizer, rng = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98)), random.Random(0)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 3e-3 * min(10 * (step + 1) / steps, 1 - step / steps)
        optimizer.zero_grad()
        nn.functional.cross_entropy(*predict(padded(rng.choices(text.train, k=48)))).backward()
        optimizer.step()

    model.eval().requires_grad_(False)
    logits, answers = predict(padded(text.held_out[:1500]))
    counts = torch.tensor([word for line in text.train for word in line[1:]]).bincount(minlength=len(text.words)) + 1
    perplexity = nn.functional.cross_entropy(logits, answers).exp()
    unigram = (counts.sum() / counts[answers]).log().mean().exp()
    print(f"Held-out perplexity: {perplexity:.1f}; word frequencies alone: {unigram:.1f}")
