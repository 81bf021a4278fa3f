"""The decoder alone, as in GPT: it predicts the next word, and writes through the translator's own cache and search.

python examples/continue_text.py FILE "two dogs"
"""

import argparse
from types import SimpleNamespace

import torch
from torch import Tensor
from words import D_MODEL, END, MASK, PAD, START, UNKNOWN, Text, WordModel, learn

from transformer import Decoder
from transformer.config import DecodeConfig
from transformer.decoding.cache import CachedDecoder
from transformer.decoding.search import beam_search


class LanguageModel(WordModel):
    def __init__(self, vocabulary: int) -> None:
        super().__init__(vocabulary)
        self.decoder = Decoder(2, D_MODEL, num_heads=4, d_ff=256, dropout=0, pre_norm=True, cross_attention=False)

    def predict(self, lines: Tensor) -> tuple[Tensor, Tensor]:
        states, following = self.decoder(self.embed(lines[:, :-1])), lines[:, 1:]
        return self.generator(states[following != PAD]), following[following != PAD]

    def continue_from(self, prompt: list[int], most: int = 30) -> list[int]:
        settings = DecodeConfig()
        decoder = CachedDecoder(self, sources=[[]], beam=settings.beam, max_steps=len(prompt) + most)
        decoder.read(prompt[:-1])
        vocabulary = SimpleNamespace(bos_id=prompt[-1], eos_id=END, banned_ids=[PAD, UNKNOWN, START, MASK])
        [[best, *_]] = beam_search(decoder, [most], settings, vocabulary)
        return best.tokens


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", help="text to learn from, a sentence to a line")
parser.add_argument("beginning", help="the first words of a sentence")
parser.add_argument("--steps", type=int, default=500)
options = parser.parse_args()

torch.manual_seed(0)
text = Text(options.file)
model = LanguageModel(len(text.words))
learn(model, text, model.predict, options.steps)
prompt = text.encode(text.split(options.beginning))[:-1]
print(options.beginning, *(text.words[word] for word in model.continue_from(prompt)))
