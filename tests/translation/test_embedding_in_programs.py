"""Translator with threads, forked processes, pickle and inputs of the wrong type."""

import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from tests.helpers import make_untrained_model
from transformer import Translator, UserError
from transformer.data.demo import generate_demo_pairs
from transformer.decoding import batching
from transformer.runtime.threads import use_torch_threads

SOURCE, TRANSLATION = "The dog sees a red ball.", "Der Hund sieht einen roten Ball."


def run_script(code, demo_run):
    environment = os.environ | {"OMP_NUM_THREADS": "2", "PYTHONUTF8": "1"}
    command = [sys.executable, "-W", "ignore", "-c", code, demo_run]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", env=environment, timeout=90)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_short_request_does_not_wait_for_all_batches_of_a_long_one(demo_run, enforce_eager, monkeypatch):
    translator = Translator.load(demo_run, device="cpu", enforce_eager=enforce_eager)
    lines = [source for source, _ in generate_demo_pairs("train")[:200]]
    beam_search, batch_sizes, has_started = batching.beam_search, [], threading.Event()

    def record_batch(decoder, limits, options, *arguments):
        has_started.set()
        batch_sizes.append(options.batch_size)
        return beam_search(decoder, limits, options, *arguments)

    monkeypatch.setattr(batching, "beam_search", record_batch)
    with use_torch_threads(2), ThreadPoolExecutor(1) as executor:
        long_request = executor.submit(translator.translate, lines, beam=1, batch_size=2)
        assert has_started.wait(30)
        short_result = translator.translate([SOURCE, lines[0]], beam=1, batch_size=1)
        assert short_result == [TRANSLATION, long_request.result()[0]]
    assert len(batch_sizes) > 100 and 1 not in batch_sizes[50:]


def test_thread_translates_after_the_main_thread_has_returned(demo_run):
    code = f"""
import sys, threading
from transformer import Translator
translator = Translator.load(sys.argv[1], device="cpu")

def translate_late():
    threading.main_thread().join()
    print(*set(translator.translate([{SOURCE!r}] * 2)))
    print(*set(Translator.load(sys.argv[1], device="cpu", enforce_eager=True).translate([{SOURCE!r}], batch_size=1)))

threading.Thread(target=translate_late).start()
"""
    assert run_script(code, demo_run) == [TRANSLATION] * 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
def test_forked_child_translates_scores_and_exits(demo_run):
    code = f"""
import faulthandler, gc, multiprocessing, os, sys, torch
from transformer import Translator, UserError
from transformer.decoding.onnx import backend
backend._MIN_INTRA_OP_WEIGHT_BYTES = 0  # as for a large model, whose sessions have threads of their own
translator = Translator.load(sys.argv[1], device="cpu", threads=2)

def use_translator(_=None):
    torch.ones(10**6).sum()  # a parallel region, as a large model has when it aligns tags
    [tagged], [[best, _]] = translator.translate(["A <b>red</b> ball."]), translator.n_best([{SOURCE!r}], 2)
    return tagged, best.text, next(translator.score([({SOURCE!r}, best.text)]))

expected = use_translator()
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map_async(use_translator, range(2)).get(30) == [expected] * 2)
    print(*pool.apply_async(translator.translate, [[{SOURCE!r}]]).get(30), flush=True)
if not (process_id := os.fork()):
    faulthandler.dump_traceback_later(30, exit=True)
    try:
        Translator.load(sys.argv[1], threads=2)
    except UserError as error:
        print("forked" in str(error))
    del translator
    gc.collect()
    sys.exit()
print(os.waitpid(process_id, 0)[1], torch.get_num_threads())
"""
    assert run_script(code, demo_run) == ["True", TRANSLATION, "True", "0 2"]


def test_pickle_reloads_by_absolute_path_with_the_same_options(demo_run, tmp_path, monkeypatch):
    monkeypatch.chdir(demo_run.parent)
    original = Translator.load(demo_run.name, precision="bf16", device="cpu")
    original.quiet = True
    pickled = pickle.dumps(original)
    monkeypatch.chdir(tmp_path)
    restored = pickle.loads(pickled)
    pairs = [(SOURCE, "Die Katze singt.")]
    assert len(pickled) < 1000 and restored.quiet
    assert list(restored.score(pairs)) == list(original.score(pairs))
    assert list(restored.score(pairs)) != list(Translator.load(demo_run, device="cpu").score(pairs))
    with pytest.raises(pickle.PicklingError, match=r"Translator\.load"):
        pickle.dumps(Translator(make_untrained_model()))


@pytest.mark.parametrize("method", ["translate", "stream", "n_best", "sample"])
@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a", float("nan")], "index 1 is of type float"),
        (["a", "b", None], "index 2 is of type NoneType"),
        ([b"a"], "index 0 is of type bytes"),
        (pd.DataFrame({"text": [SOURCE]}), "got a DataFrame"),
        ({"greeting": SOURCE}, "got a dict"),
    ],
)
def test_wrong_input_type_is_named_with_its_index(translator, method, texts, message):
    with pytest.raises(TypeError, match=message):
        list(getattr(translator, method)(texts, 1))


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([("a", "b"), ("a", None)], "index 1 is of type NoneType"),
        (["ab"], "index 0, of type str, is not a"),
        ([("a", "b", "c")], "index 0, of type tuple, is not a"),
        (pd.DataFrame({"en": ["a"], "de": ["b"]}), "got a DataFrame"),
    ],
)
def test_wrong_pair_type_is_named_with_its_index(translator, pairs, message):
    with pytest.raises(TypeError, match=message):
        list(translator.score(pairs))


def test_series_and_arrays_of_strings_are_accepted(translator):
    assert translator.translate(pd.Series([SOURCE], index=[7])) == [TRANSLATION]
    assert translator.translate(np.array([SOURCE])) == [TRANSLATION]
    pair = SOURCE, TRANSLATION
    assert list(translator.score(np.array([pair]))) == list(translator.score([pair]))


def test_stream_yields_the_lines_before_a_failing_one(translator):
    def generate_lines():
        yield SOURCE
        raise UserError("line 2 is invalid")

    translations = translator.stream(generate_lines())
    assert next(translations) == TRANSLATION
    with pytest.raises(UserError, match="line 2"):
        next(translations)
