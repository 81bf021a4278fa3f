"""The encoder alone, as in BERT: it reads both ways to fill in a hidden word.

python examples/fill_mask.py FILE "a man is _ a bike ."
"""

import argparse

import torch
from torch import Tensor
from words import D_MODEL, END, MASK, PAD, Text, WordModel, learn

from transformer import Encoder


class MaskedModel(WordModel):
    def __init__(self, vocabulary: int) -> None:
        super().__init__(vocabulary)
        self.encoder = Encoder(num_layers=2, d_model=D_MODEL, num_heads=4, d_ff=256, dropout=0, pre_norm=True)

    def forward(self, tokens: Tensor) -> Tensor:
        """(batch, length) -> logits for each masked word: (masks, vocabulary)"""
        states = self.encoder(self.embed(tokens), mask=(tokens != PAD).unsqueeze(1))
        return self.generator(states[tokens == MASK])

    def predict(self, lines: Tensor) -> tuple[Tensor, Tensor]:
        hidden = (lines == MASK) | ((lines > END) & (torch.rand(lines.shape) < 0.2))
        return self(lines.masked_fill(hidden, MASK)), lines[hidden]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", help="text to learn from, a sentence to a line")
parser.add_argument("sentence", help="with _ for each word to fill in")
parser.add_argument("--steps", type=int, default=800)
options = parser.parse_args()

torch.manual_seed(0)
text = Text(options.file)
model = MaskedModel(len(text.words))
learn(model, text, model.predict, options.steps)
for logits in model(torch.tensor([text.encode(text.split(options.sentence))])):
    print("_ =", ", ".join(text.words[MASK + 1 + word] for word in logits[MASK + 1 :].topk(3).indices))
