"""The code paths for MPS and CUDA, on fake tensors. These tests check devices, dtypes and shapes, but no values."""

import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.decoding.fake_devices import use_fake_device
from tests.helpers import (
    get_demo_tokenizer,
    make_small_config,
    make_small_overrides,
    make_untrained_model,
    read_metrics,
)
from tests.training.steps import ALL_PAIR_INDICES, SMALL_STORE, StepRunner
from transformer.config import load_config
from transformer.decoding.backend import SearchOptions
from transformer.decoding.cuda.backend import CudaBackend
from transformer.decoding.eager import EagerBackend
from transformer.decoding.factory import BackendOptions, create_backend
from transformer.errors import UserError
from transformer.runtime.distributed import DistributedContext
from transformer.training.step import timing
from transformer.training.step.collate import PackedBatch
from transformer.training.step.packed_attention import BlockDiagonalIndex
from transformer.training.trainer import train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fake devices require torch's Linux build")

aten = torch.ops.aten

AMPERE, TURING = (8, 0), (7, 5)
ADAM_OVERRIDES = ["train.optimizer=adam"]
MUON_OVERRIDES = ["train.optimizer=muon", "train.consistency=1", "train.vocabulary_share=0.3"]


def make_runner(device, *overrides):
    network_arguments = {"encoder_layers": 1, "decoder_layers": 1, "dropout": 0.1, "output_bias": True}
    return StepRunner(
        *overrides, context=DistributedContext(device), vocab_size=len(get_demo_tokenizer()), **network_arguments
    )


def record_activation_dtypes(network):
    dtypes, attention = set(), network.decoder.layers[0].self_attention
    attention.register_forward_hook(lambda _module, _inputs, output: dtypes.add(output.dtype))
    return dtypes


def simulate_flash_attention_build(is_available):
    return patch("torch.backends.cuda.is_flash_attention_available", return_value=is_available)


@pytest.mark.parametrize("overrides", [ADAM_OVERRIDES, MUON_OVERRIDES], ids=["adam", "muon"])
@pytest.mark.parametrize(
    ("device_type", "capability", "has_flash_kernel", "precision", "expected_dtype"),
    [
        ("mps", None, False, "auto", torch.float32),
        ("mps", None, False, "bf16", torch.bfloat16),
        ("mps", None, False, "fp16", torch.float16),
        ("cuda", AMPERE, True, "fp32", torch.float32),
        ("cuda", AMPERE, False, "auto", torch.bfloat16),  # as on Windows
        ("cuda", TURING, True, "auto", torch.float16),
    ],
)
def test_eager_step_runs_on_the_device(device_type, capability, has_flash_kernel, precision, expected_dtype, overrides):
    with (
        use_fake_device(device_type, capability) as (device, operators),
        simulate_flash_attention_build(has_flash_kernel),
    ):
        runner = make_runner(device, f"train.precision={precision}", *overrides)
        activation_dtypes = record_activation_dtypes(runner.network)
        batch = runner.collator.collate_step(SMALL_STORE, ALL_PAIR_INDICES, step=1)
        assert type(batch.micro_batches[0].attention_index) is BlockDiagonalIndex
        assert (batch.candidates is not None) == (overrides is MUON_OVERRIDES)

        training_loss = runner.train_step.run_step(batch, 0.01)
        assert aten._fused_adamw_.default in operators
        assert (aten._amp_update_scale_.default in operators) == (expected_dtype == torch.float16)
        assert operators.count(aten._local_scalar_dense.default) == (device_type == "mps")  # host synchronizations

        # A checkpoint is in host memory.
        runner.optimizer.load_state_dict({name: x.cpu() for name, x in runner.optimizer.state_dict().items()})
        runner.optimizer.update_parameters(0.01)
        runner.network.eval()
        validation_batch = runner.collator.packed_collator.collate_pairs(SMALL_STORE, ALL_PAIR_INDICES)
        validation_loss = runner.train_step.compute_loss(validation_batch)

        assert activation_dtypes == {expected_dtype}
        results = training_loss, validation_loss, *runner.get_gradients()
        assert {(x.device, x.dtype) for x in results} == {(device, torch.float32)}


def test_training_run_selects_mps_validates_and_saves(tmp_path):
    overrides = "train.device=auto", "train.max_steps=2", "train.micro_batch_tokens=150"
    with use_fake_device("mps") as (_, operators):
        train(make_small_config(tmp_path / "run", *overrides))
    assert operators.count(aten._fused_adamw_.default) >= 2
    assert [record["step"] for record in read_metrics(tmp_path / "run", "valid_bleu")][-1] == 2
    assert (tmp_path / "run/best/model.safetensors").exists()


@pytest.mark.parametrize("overrides", [ADAM_OVERRIDES, MUON_OVERRIDES], ids=["adam", "muon"])
@pytest.mark.parametrize(("precision", "expected_dtype"), [("auto", torch.bfloat16), ("fp16", torch.float16)])
def test_graph_step_runs_on_the_device_and_then_makes_few_host_calls(precision, expected_dtype, overrides):
    with use_fake_device("cuda", AMPERE) as (device, operators), simulate_flash_attention_build(True):
        runner = make_runner(device, f"train.precision={precision}", *overrides)
        activation_dtypes = record_activation_dtypes(runner.network)
        for step in (1, 2):
            runner.run_step(step, SMALL_STORE, ALL_PAIR_INDICES, 0.01)
        driver = runner.train_step.runner.driver
        assert (driver.capture_count, driver.replay_count) == (2, 3)
        operators.clear()
        loss = runner.run_step(3, SMALL_STORE, ALL_PAIR_INDICES[1:], 0.01)
        assert (driver.capture_count, driver.replay_count) == (2, 5)
        assert len(operators) <= 10 and aten._local_scalar_dense.default not in operators

        runner.network.eval()
        validation_batch = runner.collator.packed_collator.collate_pairs(SMALL_STORE, ALL_PAIR_INDICES)
        results = loss, runner.train_step.compute_loss(validation_batch), *runner.get_gradients()
        assert {(x.device, x.dtype) for x in results} == {(device, torch.float32)}
        assert activation_dtypes == {expected_dtype}


def test_training_run_on_cuda_measures_the_device_and_validates_with_graphs(tmp_path, monkeypatch):
    backends = []
    monkeypatch.setattr(
        CudaBackend, "search_batch", lambda self, sources, _: backends.append(self) or [[]] * len(sources)
    )
    monkeypatch.setattr(timing, "_MIN_TIMED_SECONDS", 0)
    overrides = [x for x in make_small_overrides(tmp_path / "run") if not x.startswith("model.")]
    overrides += ["data.source_lang=en", "data.target_lang=de", "train.device=cuda"]
    with use_fake_device("cuda") as (_, operators), simulate_flash_attention_build(True):
        train(load_config("auto", [*overrides, "train.max_steps=3", "train.max_minutes=5"]))
    assert operators.count(aten._fused_adamw_.tensor_lr) == 2 * 2 * 3  # two networks, two groups, three calls
    assert backends and backends[0].network.embedding.weight.dtype == torch.float16


def test_bf16_is_refused_before_ampere():
    with use_fake_device("cuda", TURING) as (device, _), pytest.raises(UserError, match=r"cuda:0 has 7\.5"):
        make_runner(device, "train.precision=bf16")


@pytest.mark.parametrize(
    ("device_type", "options", "expected_class", "expected_dtype"),
    [
        ("mps", BackendOptions(), EagerBackend, torch.float32),
        ("mps", BackendOptions("fp16"), EagerBackend, torch.float16),
        ("cuda", BackendOptions("bf16", enforce_eager=True), EagerBackend, torch.bfloat16),
        ("cuda", BackendOptions(), CudaBackend, torch.float16),
    ],
)
def test_backend_runs_on_the_device(device_type, options, expected_class, expected_dtype):
    model, sources = make_untrained_model(), [[5, 6, 7], [8], [9, 9]]
    pairs = list(zip(sources, reversed(sources), strict=True))
    with use_fake_device(device_type) as (device, _):
        backend = create_backend(model, options)
        assert type(backend) is expected_class
        assert {(x.device, x.dtype) for x in backend.network.parameters()} == {(device, expected_dtype)}

        # A search takes these paths only for some values of the logits.
        with torch.inference_mode():
            decoder = backend.create_decoder(sources, 2, 3)
            for kept_rows in ([2, 1], [0]):  # the first compaction moves a row, and the second does not
                active_mask = np.ones((len(kept_rows) + 1, 2), bool)
                active_mask[0, 1] = False
                logits = decoder.decode_step(np.full(active_mask.shape, 5), active_mask)
                assert (logits.device, logits.shape) == (device, (active_mask.sum(), len(model.tokenizer)))
                decoder.reorder_beams(np.zeros(active_mask.shape, np.int64))
                decoder.compact_batch(np.array(kept_rows))

        for settings in {"beam": 3}, {"beam": 1, "need_scores": False}, {"beam": 1, "seed": 1}:
            # The fake device's copies to the host hold values up to 5, which must be valid sentence indices.
            assert len(backend.search_batch(sources * 2, SearchOptions(max_length=1, **settings))) == 6
        if expected_class is CudaBackend:
            assert backend.runner.driver.capture_count == len(backend.runner.graphs) == 6
            for search in backend.searches.values():
                search.decoders[0].compact_batch(search.beams.move_unfinished_rows_first()[:2], step_count=2)
        assert len(backend.score_pairs(pairs)) == 3
        [weights] = backend.compute_attention(pairs[:1])
        assert (weights.cross.device.type, weights.cross.dtype, weights.cross.shape[2:]) == (
            "cpu",
            torch.float32,
            (3, 4),
        )


@pytest.mark.parametrize(("device_type", "field_name"), [("mps", "attention_index"), ("cuda", "label_order")])
def test_fake_device_detects_a_batch_field_left_on_the_cpu(device_type, field_name, monkeypatch):
    copy_batch = PackedBatch.to

    def copy_other_fields(batch, device):
        return replace(copy_batch(batch, device), **{field_name: getattr(batch, field_name)})

    monkeypatch.setattr(PackedBatch, "to", copy_other_fields)
    with use_fake_device(device_type) as (device, _), pytest.raises(RuntimeError, match="both cpu and"):
        make_runner(device, *MUON_OVERRIDES).run_step(1, SMALL_STORE, ALL_PAIR_INDICES, 0.01)


def test_fake_mps_device_rejects_float64_and_operators_without_a_kernel():
    with use_fake_device("mps") as (device, _):
        with pytest.raises(TypeError, match="float64"):
            torch.from_numpy(np.zeros(2)).to(device)
        with pytest.raises(NotImplementedError, match="no MPS kernel"):
            aten.cudnn_affine_grid_generator(torch.zeros(1, 2, 3, device=device), 1, 1, 1, 1)
