"""Run with `make gpu`. These tests are skipped without a CUDA GPU."""

import numpy as np
import pytest
import sacrebleu
import torch

from tests.helpers import make_small_config, read_metrics
from tests.training.steps import StepRunner, make_random_pairs
from transformer import Translator
from transformer.data.demo import generate_demo_pairs
from transformer.data.token_store import TokenStore
from transformer.runtime.cuda_graphs import GraphRunner
from transformer.runtime.distributed import DistributedContext
from transformer.training.trainer import train

pytestmark = pytest.mark.gpu

STORE = TokenStore.from_ids(make_random_pairs([(length, 2 * length % 37 + 1) for length in range(1, 60)]))


def make_gpu_runner(*overrides, **network_arguments):
    context = DistributedContext(torch.device("cuda"))
    return StepRunner("train.precision=auto", *overrides, context=context, d_model=64, **network_arguments)


@pytest.mark.parametrize(("precision", "compiled"), [("fp32", False), ("fp16", False), ("auto", False), ("auto", True)])
def test_gradients_match_the_cpu(precision, compiled, warning_messages):
    """Without clipping, which would give both gradients the same norm and so hide a wrong loss scale."""
    overrides = f"train.precision={precision}", f"train.compile={compiled}", "train.clip_norm=null"
    gradients = []
    for runner in (StepRunner("train.clip_norm=null", d_model=64), make_gpu_runner(*overrides)):
        for step in (1, 2, 3):  # the third only replays
            runner.run_step(step, STORE, np.arange(step, len(STORE)), 0.0)
        gradients.append(torch.cat([gradient.flatten().cpu() for gradient in runner.get_gradients()]))
    assert (gradients[0] - gradients[1]).norm() < 0.1 * gradients[0].norm()
    assert not warning_messages


@pytest.mark.parametrize("overrides", [["train.optimizer=adam"], ["train.consistency=1", "train.precision=fp16"]])
def test_steps_after_warm_up_only_replay(overrides):
    runner = make_gpu_runner(*overrides, dropout=0.1)
    for step in (1, 2):
        runner.run_step(step, STORE, np.arange(len(STORE)), 0.001)
    graphs = dict(runner.train_step.runner.graphs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [runner.run_step(step, STORE, np.arange(step, len(STORE)), 0.001) for step in (3, 4, 5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()
    assert len(graphs) == 2 and runner.train_step.runner.graphs == graphs


def test_training_learns_the_demo_grammar(tmp_path, warning_messages):
    shape = ["model.d_model=64", "model.d_ff=128", "train.max_steps=600", "train.batch_tokens=2000"]
    train(make_small_config(tmp_path / "run", *shape, "train.device=cuda", use_demo_corpus=True))
    assert read_metrics(tmp_path / "run", "valid_bleu")[-1]["valid_bleu"] > 70
    assert not warning_messages


def test_operation_that_invalidates_a_capture_leaves_cuda_usable(warning_messages):
    def add_random_number():
        total.add_(float(torch.rand((), device="cuda")))  # a capture cannot synchronize

    total, expected = torch.zeros(1, device="cuda"), 0
    runner = GraphRunner(torch.device("cuda"), "The test")
    for seed in (1, 2):
        runner.run_function("add", add_random_number, [total], seed)
        torch.manual_seed(seed)
        expected += float(torch.rand((), device="cuda"))
    torch.cuda.empty_cache()
    assert float(total) == pytest.approx(expected) and len(warning_messages) == 1
    runner = GraphRunner(torch.device("cuda"), "The test")
    runner.run_function("add", lambda: total.add_(torch.rand(1, device="cuda")), [total], seed=1)
    assert runner.graphs


@pytest.mark.parametrize("precision", ["fp32", "fp16", "auto"])
def test_translations_match_the_cpu(demo_run, translator, precision):
    sources = [source for source, _ in generate_demo_pairs("test")] + ["The dog sees a <b>red</b> ball."]
    translations = Translator.load(demo_run, precision=precision, device="cuda").translate(sources)
    assert sacrebleu.corpus_bleu(translations, [translator.translate(sources)]).score > 98
