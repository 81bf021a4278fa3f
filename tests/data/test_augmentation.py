"""Copy augmentation and the word statistics behind it. The oracle is the decoded text."""

import re
from functools import cache

import numpy as np
import pytest

from tests.helpers import get_demo_tokenizer
from transformer.data.augmentation import CopyAugmenter
from transformer.data.token_store import TokenStore
from transformer.data.words import WordSplitter, learn_dictionary, learn_translated_words
from transformer.text.names import NameDetector, hash_word
from transformer.text.placeholders import PLACEHOLDER_LETTERS


def make_word(number, alphabet):
    return "".join(alphabet[int(digit)] for digit in f"{number:04d}")


@cache
def make_pairs(translate_name=str):
    """Each of 1,500 source words has one translation, and each name occurs once."""
    numbers = np.random.default_rng(0).integers(1500, size=(3000, 3))
    pairs = []
    for index, row in enumerate(numbers):
        name = "K" + make_word(index, "aeioulmnrs")
        source, target = ([make_word(x, alphabet) for x in row] for alphabet in ("abcdefghil", "mnoprstuwz"))
        pairs.append((f"{' '.join(source)} ({name}).", f"{' '.join(target)} {translate_name(name)}!"))
    return pairs


def make_store(pairs):
    return TokenStore.from_text(pairs, get_demo_tokenizer(), 256)


@cache
def make_augmenter(max_length=256):
    dictionary = learn_dictionary(make_store(make_pairs()), WordSplitter(get_demo_tokenizer()))
    return CopyAugmenter(get_demo_tokenizer(), dictionary, 0.5, max_length, seed=1)


def augment_texts(step, max_length=256):
    store, indices = make_augmenter(max_length).augment_pairs(make_store(make_pairs()[:600]), np.arange(600), step)
    return [tuple(map(get_demo_tokenizer().decode, store.get_pair(index))) for index in indices]


def test_word_hashes_do_not_depend_on_the_tokenization():
    store = make_store([("The dog (Katze) runs, dog.", "Katze sieht den Hund")])
    words = WordSplitter(get_demo_tokenizer()).split_words(store.tokens, store.lengths.ravel())
    expected = ["The", "dog", "Katze", "runs", "dog", "Katze", "sieht", "den", "Hund"]
    assert [x for x in words.hashes.tolist() if x in map(hash_word, expected)] == list(map(hash_word, expected))


def test_each_replaced_source_word_is_copied_by_the_target():
    kinds = set()
    for original, augmented in zip(make_pairs(), augment_texts(step=1), strict=False):
        assert [re.sub(r"\w+", "w", text) for text in augmented] == ["w w w (w).", "w w w w!"]
        for old_source, old_target, source, target in zip(
            *(re.findall(r"\w+", x) for x in original + augmented), strict=True
        ):
            if (source, target) != (old_source, old_target):
                assert source == target
                kinds.add(
                    "placeholder" if source in PLACEHOLDER_LETTERS else "term" if source == old_target else "name"
                )
    assert kinds == {"placeholder", "term", "name"}


def test_augmentation_depends_only_on_the_step_and_respects_its_rate_and_length_limit():
    assert augment_texts(step=1) == augment_texts(step=1) != augment_texts(step=2)
    changed_fraction = np.mean([x != y for x, y in zip(augment_texts(step=1), make_pairs(), strict=False)])
    assert changed_fraction == pytest.approx(0.45, abs=0.08)
    assert augment_texts(step=1, max_length=5) == make_pairs()[:600]


def test_names_are_the_capitalized_words_that_the_corpus_does_not_translate():
    splitter = WordSplitter(get_demo_tokenizer())
    pairs = [*make_pairs(), *[("Anna runs in Austria.", "Anna läuft in Kakanien.")] * 3]
    detector = NameDetector(learn_translated_words(make_store(pairs), splitter).tolist())
    assert [word for word in ["Anna", "Austria", "Runs", "RUNS", "Unseen"] if detector.is_name(word)] == [
        "Anna",
        "Unseen",
    ]
    assert learn_translated_words(make_store(make_pairs(lambda name: name + "s")), splitter) is None
