"""model.class_name and model.activation, from training to every backend. The subclass is that of examples/rotary.py."""

import json
import math
import runpy
import shutil
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.decoding.test_backends import ALL_BACKENDS, BACKENDS, assert_agrees_with_forward, score_with_forward
from tests.helpers import make_random_network, make_small_config, make_untrained_model, randomize_parameters
from tests.mock_graphs import use_mock_graph_training
from tests.training import steps
from transformer import Transformer, Translator, UnsupportedModelError, UserError
from transformer.data.prepare import CorpusSet, prepare_data
from transformer.data.token_store import TokenStore
from transformer.decoding.backend import SearchOptions
from transformer.interop.ct2 import save_ctranslate2
from transformer.interop.marian import save_marian
from transformer.runtime.threads import use_torch_threads
from transformer.storage import create_network, load_model, networks, save_model
from transformer.training.step import cuda_graph, timing
from transformer.training.trainer import train

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/rotary.py"), run_name="rotary")
RotaryTransformer = EXAMPLE["RotaryTransformer"]
ROTARY_OVERRIDES = ["model.class_name=RotaryTransformer", "train.max_steps=2", "train.save_every=1"]


def make_rotary_network(**arguments):
    return randomize_parameters(RotaryTransformer(**make_random_network(**arguments).arguments)).eval()


@pytest.fixture
def model():
    plain_model = make_untrained_model()
    return replace(plain_model, network=make_rotary_network(vocab_size=len(plain_model.tokenizer), d_model=32))


@pytest.fixture(scope="module")
def rotary_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("rotary") / "run"
    train(make_small_config(run_directory, *ROTARY_OVERRIDES))
    return run_directory


def hide_subclasses():
    """As in a program that has not defined the class."""
    return patch.object(networks, "_iterate_classes", lambda base: [base])


def test_example_equals_the_plain_model_with_complex_rotations_of_queries_and_keys():
    network, plain_network = make_rotary_network(), make_random_network()
    plain_network.load_state_dict(network.state_dict())
    plain_network.embed = lambda tokens: plain_network.embedding(tokens) * math.sqrt(network.d_model)

    def rotate_projection(module, inputs, output):
        """Pair i at position m is multiplied by exp(j m 10000^(-2i / d_k)). d_k is 8."""
        pairs = torch.view_as_complex(output.unflatten(-1, (2, 4, 2)))
        angles = torch.arange(output.size(1))[:, None, None] * 10000 ** (-2 * torch.arange(4) / 8)
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(2)

    source, target = torch.randint(4, 40, (2, 9)), torch.randint(4, 40, (2, 7))
    source[1, 5:] = network.pad_id
    assert not torch.allclose(network(source, target), plain_network(source, target), atol=0.01)
    for layer in [*plain_network.encoder.layers, *plain_network.decoder.layers]:
        layer.self_attention.w_q.register_forward_hook(rotate_projection)
        layer.self_attention.w_k.register_forward_hook(rotate_projection)
    torch.testing.assert_close(network(source, target), plain_network(source, target), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("step_name", ["EagerStep", "ThreadedStep", "CudaGraphStep"])
def test_packed_training_has_the_loss_and_gradients_of_the_padded_forward_pass(step_name, monkeypatch):
    monkeypatch.setattr(steps, "make_random_network", make_rotary_network)
    monkeypatch.setattr(cuda_graph, "use_autocast", lambda *_: nullcontext())
    with (
        use_mock_graph_training() if step_name == "CudaGraphStep" else nullcontext(),
        use_torch_threads(2 if step_name == "ThreadedStep" else 1),
    ):
        runner = steps.StepRunner("train.label_smoothing=0", "train.micro_batch_tokens=150")
        assert type(runner.train_step).__name__ == step_name
        for period in (7, 5):  # several sentences share a row; the second batch replays the graph with other positions
            pairs = steps.make_random_pairs([(index % period + 1, index % 6 + 2) for index in range(40)])
            loss = runner.compute_gradients(TokenStore.from_ids(pairs), np.arange(len(pairs)))
            expected_loss = steps.compute_padded_loss(runner.network, pairs, label_smoothing=0)
            token_count = sum(len(target) + 1 for _, target in pairs)
            expected_gradients = torch.autograd.grad(expected_loss / token_count, list(runner.network.parameters()))
            torch.testing.assert_close(loss, expected_loss.detach(), atol=0, rtol=1e-4)
            torch.testing.assert_close(runner.get_gradients(), expected_gradients, atol=1e-5, rtol=1e-3)
    assert step_name != "CudaGraphStep" or runner.train_step.runner.driver.replay_count


@pytest.mark.parametrize("backend_name", ALL_BACKENDS)
def test_every_hypothesis_of_a_beam_search_has_the_score_of_the_forward_pass(model, backend_name):
    create, tolerance = BACKENDS[backend_name]
    backend, sources = create(model), [[5, 6, 7], [30]]
    results = zip(sources, backend.search_batch(sources, SearchOptions(beam=3, prune=None)), strict=True)
    pairs, scores = zip(*(((source, x.tokens), x.score) for source, xs in results for x in xs), strict=True)
    expected = [score_with_forward(model, *pair) for pair in pairs]
    assert scores == pytest.approx(expected, abs=tolerance)
    assert backend.score_pairs(list(pairs)) == pytest.approx(expected, abs=tolerance)
    [cross_attention], [weights] = backend.compute_cross_attention([pairs[0]]), backend.compute_attention([pairs[0]])
    np.testing.assert_allclose(cross_attention, weights.cross.mean(1), atol=tolerance)


def test_example_trains_and_translates_without_a_backend_fallback(tmp_path, monkeypatch, capsys, warning_messages):
    """With a smaller corpus and smaller batches."""
    main, corpus = EXAMPLE["main"], make_small_config(tmp_path / "run").data.train[0].path
    overrides = {"data.train": corpus, "data.valid": None, "data.test": None, "train.batch_tokens": 100}
    monkeypatch.setitem(main.__globals__, "train", partial(main.__globals__["train"], overrides=overrides))
    monkeypatch.setattr(sys, "argv", ["rotary", str(tmp_path / "run"), "The dog sleeps.", "--steps", "2"])
    main()
    translations = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert translations["eager"] and translations["ONNX fp32"] and translations["ONNX int8"]
    assert not [message for message in warning_messages if "eager backend" in message]
    assert type(load_model(tmp_path / "run").network) is RotaryTransformer


def test_checkpoints_resuming_and_fine_tuning_keep_the_class(rotary_run, tmp_path):
    assert type(load_model(rotary_run / "checkpoints/step-000000001.safetensors").network) is RotaryTransformer
    train(make_small_config(tmp_path / "tuned", f"train.init_from={rotary_run}", "train.max_steps=1", "train.replay=0"))
    assert type(load_model(tmp_path / "tuned").network) is RotaryTransformer

    config = make_small_config(shutil.copytree(rotary_run, tmp_path / "resumed"), *ROTARY_OVERRIDES)
    (tmp_path / "resumed/checkpoints/step-000000002.safetensors").unlink()
    shutil.rmtree(tmp_path / "resumed/last")
    config = config.model_copy(update={"data": make_small_config(rotary_run).data})
    with hide_subclasses(), pytest.raises(UserError, match="class_name=RotaryTransformer"):
        train(config)
    train(config)
    assert type(load_model(tmp_path / "resumed/last").network) is RotaryTransformer


def test_undefined_class_is_an_error(rotary_run, tmp_path):
    with hide_subclasses():
        with pytest.raises(UserError, match="defined no subclass of Transformer"):
            Translator.load(rotary_run)
        with pytest.raises(UserError, match="class_name=RotaryTransformer"):
            train(make_small_config(tmp_path / "tuned", f"train.init_from={rotary_run}"))
    with pytest.raises(UserError, match=r"class_name=Missing"):
        train(make_small_config(tmp_path / "new", "model.class_name=Missing"))


def test_fine_tuning_a_plain_model_warns_that_the_class_is_ignored(demo_run, tmp_path, warning_messages):
    overrides = f"train.init_from={demo_run}", "train.replay=0"
    train(make_small_config(tmp_path / "run", *ROTARY_OVERRIDES, *overrides))
    assert any("ignores" in message and "model.class_name" in message for message in warning_messages)
    assert type(load_model(tmp_path / "run").network) is Transformer


def test_speed_probe_builds_the_class(rotary_run, monkeypatch):
    monkeypatch.setattr(timing, "_MIN_TIMED_SECONDS", 0)
    config = make_small_config(rotary_run, *ROTARY_OVERRIDES)
    with patch.object(timing, "create_train_step", wraps=timing.create_train_step) as create_train_step:
        timing.measure_tokens_per_second(config, prepare_data(CorpusSet(config.data), None), torch.device("cpu"))
    assert type(create_train_step.call_args.args[0].network) is RotaryTransformer


def test_saved_class_name_cannot_be_removed_or_added(model, tmp_path):
    """The network here was constructed directly, not from a config."""
    for name, saved_model in {"rotary": model, "plain": make_untrained_model()}.items():
        save_model(saved_model, tmp_path / name)
        config = json.loads((tmp_path / name / "config.json").read_text())
        assert ("class_name" in config["architecture"]) == (name == "rotary")
        if not config["architecture"].pop("class_name", None):
            config["architecture"]["class_name"] = "RotaryTransformer"
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        with pytest.raises(UserError, match=r"config\.json has class_name="):
            load_model(tmp_path / name)


@pytest.mark.parametrize("export_model", [save_ctranslate2, partial(save_marian, model_card="")])
def test_exports_refuse_a_subclass(model, export_model, tmp_path):
    with pytest.raises(UnsupportedModelError, match="class_name=RotaryTransformer"):
        export_model(model, tmp_path / "export")
    assert not (tmp_path / "export").exists()


def test_class_lookup_takes_the_latest_definition_and_refuses_ambiguous_or_unloadable_classes():
    architecture = make_random_network().arguments | {"class_name": "Redefined"}
    classes = [type("Redefined", (RotaryTransformer,), {"__module__": "notebook"}) for _ in range(2)]
    assert type(create_network(architecture)) is classes[1]
    classes.append(type("Redefined", (Transformer,), {"__module__": "library"}))
    with pytest.raises(UserError, match="notebook and library"):
        create_network(architecture)

    class FixedShape(Transformer):
        def __init__(self, vocab_size, pad_id):
            super().__init__(vocab_size, 1, 1, 8, 2, 8, pad_id=pad_id)

    with pytest.raises(UserError, match="must accept the arguments of Transformer"):
        create_network({"class_name": FixedShape.__name__, "vocab_size": 10, "pad_id": 0})
    assert "class_name" not in create_network(architecture | {"class_name": "Transformer"}).arguments


@pytest.fixture(scope="module")
def silu_model(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("silu") / "run"
    train(make_small_config(run_directory, "model.activation=silu", "train.max_steps=1"))
    model = load_model(run_directory)
    torch.manual_seed(0)
    randomize_parameters(model.network)
    return model


@pytest.mark.parametrize("backend_name", ALL_BACKENDS)
def test_configured_activation_reaches_the_network_and_every_backend(silu_model, backend_name):
    layers = [*silu_model.network.encoder.layers, *silu_model.network.decoder.layers]
    assert {layer.feed_forward.activation for layer in layers} == {F.silu}
    create, tolerance = BACKENDS[backend_name]
    assert_agrees_with_forward(create(silu_model), silu_model, tolerance)
