"""A translator whose model is a Python function."""

from dataclasses import replace
from functools import cache
from string import ascii_letters, digits, punctuation

import numpy as np
import torch

from tests.helpers import make_untrained_model
from transformer import Translator
from transformer.config import DecodeConfig
from transformer.data.demo import generate_demo_pairs
from transformer.decoding.backend import Hypothesis
from transformer.decoding.eager import EagerBackend
from transformer.text.tokenizer import JointTokenizer


@cache
def get_ascii_tokenizer():
    """Like the demo's, but it knows every printable ASCII character."""
    characters = " ".join(ascii_letters + digits + punctuation + "ÄÖÜ")
    return JointTokenizer.train([*generate_demo_pairs("train")[:500], *[(characters, characters)] * 10], 500)


class MockBackend(EagerBackend):
    """Outputs `translate_text(source)`: text, token ids, or a tuple of hypotheses. Records the sources.

    Each character attends to the character at the same position, unless `rng` is set.
    """

    def __init__(self, model, translate_text):
        super().__init__(model, torch.device("cpu"), torch.float32)
        self.translate_text, self.source_texts, self.rng = translate_text, [], None

    def search_batch(self, sources, options):
        texts = list(map(self.model.tokenizer.decode, sources))
        self.source_texts += texts
        return [self.make_hypotheses(self.translate_text(text)) for text in texts]

    def make_hypotheses(self, output):
        outputs = output if isinstance(output, tuple) else [output]
        token_lists = [self.model.tokenizer.encode(x) if isinstance(x, str) else x for x in outputs]
        return [Hypothesis(tokens, score=float(-rank), hit_limit=False) for rank, tokens in enumerate(token_lists)]

    def compute_cross_attention(self, pairs):
        return [self.compute_pair_attention(*pair)[None] for pair in pairs]

    def compute_pair_attention(self, source, target):
        if self.rng:
            return self.rng.random((len(target) + 1, len(source) + 1)) ** 8
        get_piece = self.model.tokenizer.get_piece
        lengths = ([*(len(get_piece(token).strip("▁")) for token in ids), 1] for ids in (source, target))
        source_tokens, target_tokens = (np.eye(len(x)).repeat(x, axis=0) for x in lengths)  # (characters, tokens)
        return target_tokens.T @ np.eye(len(target_tokens), len(source_tokens)) @ source_tokens


def make_mock_translator(
    translate_text=lambda text: text, target_lang="de", translated_words=None, checks=True, **options
):
    model = replace(
        make_untrained_model(target_lang), tokenizer=get_ascii_tokenizer(), translated_words=translated_words
    )
    model = replace(model, info=model.info.model_copy(update={"decode": DecodeConfig(checks=checks)}))
    return Translator(model, backend=MockBackend(model, translate_text), **options)
