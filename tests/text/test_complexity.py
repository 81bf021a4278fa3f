"""Text processing takes linear time in the line length.

Each timing test compares the CPU time for a pumped input, `prefix + unit * count + suffix`, at two lengths.
To fuzz for longer than the default, set TRANSFORMER_FUZZ_SEEDS to the number of seeds.
"""

import gc
import os
import random
import signal
import time
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import sentencex

from tests.helpers import get_demo_tokenizer
from tests.text.span_examples import FRAGMENTS
from tests.translation.mocks import make_mock_translator
from transformer.text.segmentation import Segmenter
from transformer.text.sentence_starts import learn_sentence_starts
from transformer.text.spans import find_spans
from transformer.text.truecasing import is_all_caps, truecase_text

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="requires a CPU timer to interrupt a hang")

MIN_BASELINE_SECONDS = 0.025  # the resolution of `process_time` can be as coarse as 10 ms
BASELINE_TIMEOUT_SECONDS = 3
MIN_TIMEOUT_SECONDS = 0.3
TIMEOUT_FACTOR = 20  # the timeout as a multiple of the time that linear growth from the baseline predicts
SEED_COUNT = int(os.environ.get("TRANSFORMER_FUZZ_SEEDS", "1"))


@contextmanager
def limit_cpu_time(timeout_seconds, description):
    """Fail after `timeout_seconds` of process CPU time. The signal also interrupts a regex match."""

    def fail_test(signal_number, frame):
        pytest.fail(f"{description}: exceeded {timeout_seconds:.2f} s of CPU time", pytrace=False)

    previous_handler = signal.signal(signal.SIGPROF, fail_test)
    gc.disable()  # the cost of a collection depends on the objects that other tests left
    signal.setitimer(signal.ITIMER_PROF, timeout_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous_handler)
        gc.enable()


def assert_linear_time(function, prefix, unit, suffix, length, baseline_length=300):
    baseline_text, text = (prefix + unit * (size // len(unit)) + suffix for size in (baseline_length, length))
    description = f"{prefix=}, {unit=}, {suffix=}"
    get_copying_translator()  # excludes its creation from the measurement
    with limit_cpu_time(BASELINE_TIMEOUT_SECONDS, f"{description}, {baseline_length=}"):
        start, call_count = time.process_time(), 0
        while (elapsed_seconds := time.process_time() - start) < MIN_BASELINE_SECONDS:
            function(baseline_text)
            call_count += 1
    expected_seconds = elapsed_seconds / call_count * length / baseline_length
    with limit_cpu_time(max(MIN_TIMEOUT_SECONDS, TIMEOUT_FACTOR * expected_seconds), f"{description}, {length=}"):
        function(text)


def make_line_splitter(language):
    segmenter = Segmenter(get_demo_tokenizer(), language, "de", max_tokens=100)
    return lambda line: segmenter.split_line(line, find_spans(line))


@cache
def get_copying_translator():
    return make_mock_translator()


def translate_line(text):
    get_copying_translator().translate([text])


def process_casing(text):
    text = text.replace("\ud800", " ")  # SentencePiece rejects lone surrogates
    is_all_caps(text)
    truecase_text(text, True, get_demo_tokenizer())
    learn_sentence_starts([text])


@pytest.mark.parametrize(
    ("prefix", "unit", "suffix"),
    [
        ("See (", "https://www.a.com/p,", " and others)."),
        ("See <", "https://www.a.com/p,", " and others>."),
        ("(www.a", "%s", " "),
        ("(a.com/", "{a}", " "),
        ("", "(www.a}{a, ", ""),  # quadratic if a field in a URL can contain an opening bracket
    ],
)
def test_find_spans_takes_linear_time(prefix, unit, suffix):
    assert_linear_time(find_spans, prefix, unit, suffix, 50_000)


@pytest.mark.parametrize("unit", ["私は毎朝公園で猫を見るのが好きです。", "《猫です。", "‹A dog runs. ", "猫"])
def test_split_line_bounds_input_length_of_sentencex(unit):
    """sentencex takes quadratic time. A signal cannot interrupt it, so this test checks input lengths, not CPU time."""
    line = unit * (40_000 // len(unit))
    with mock.patch.object(sentencex, "get_sentence_boundaries", wraps=sentencex.get_sentence_boundaries) as spy:
        make_line_splitter("ja")(line)
    input_lengths = [len(call.args[1]) for call in spy.call_args_list]
    assert max(input_lengths) <= 10_000
    assert sum(input_lengths) <= 2 * len(line)


def test_truecase_text_takes_linear_time_after_long_prefix_without_letters():
    assert_linear_time(lambda text: process_casing("1" * 10 * len(text) + text), "", "DOG ", "", 20_000)


@pytest.mark.parametrize(
    ("prefix", "unit", "suffix"),
    [
        ("a ", "<b>", "dog"),
        ("a ", "<b></b>", " dog"),
        ("a ", "<i>b</i>", " dog"),
        ("a dog ", " ", "<b>runs</b>"),
        ("", "猫猫 &nbsp;", ""),
        ("", "{n, plural, one {a ", "}}"),
        ("a dog ", "1", ""),
        ("a dog ", "{a}<b>", " runs"),
    ],
)
def test_translation_takes_linear_time_outside_the_model(prefix, unit, suffix):
    assert_linear_time(translate_line, prefix, unit, suffix, 20_000, baseline_length=1000)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.parametrize(
    ("step", "case_count"), [("find_spans", 40), ("translate", 6), ("casing", 6), ("split_line", 12)]
)
def test_random_pumped_input_takes_linear_time(step, case_count, seed):
    generator = random.Random(f"{step} {seed}")
    for _ in range(case_count):
        function = {
            "find_spans": find_spans,
            "translate": translate_line,
            "casing": process_casing,
            "split_line": make_line_splitter(generator.choice(["en", "de", "ja", "ru"])),
        }[step]
        unit, prefix, suffix = ("".join(generator.choices(FRAGMENTS, k=generator.randint(1, 3))) for _ in range(3))
        # An unclosed bracket forces a match to fail late, and "/" bypasses the prefilter of `find_spans`.
        prefix = "/ " + generator.choice([prefix, "(", "<", "(www.a", "<a.com/"])
        assert_linear_time(function, prefix, unit, suffix, 30_000)
