import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import CLI_COMMAND, make_random_network, make_untrained_model
from transformer.decoding.backend import SearchOptions
from transformer.decoding.eager import EagerBackend
from transformer.decoding.onnx import backend as backend_module
from transformer.decoding.onnx.attention import Int8Attention
from transformer.decoding.onnx.backend import OnnxBackend
from transformer.decoding.onnx.decoder import OnnxDecoder
from transformer.decoding.onnx.graph_builder import GraphBuilder, create_inplace_operator
from transformer.decoding.onnx.model import OnnxModel
from transformer.decoding.onnx.tracer import RowAxis, TensorProxy, TracingError
from transformer.model.layers import ACTIVATIONS
from transformer.runtime.threads import use_torch_threads
from transformer.storage import save_model

CPU = torch.device("cpu")


def make_random_sources():
    return [torch.randint(4, 400, (length,)).tolist() for length in (1, 2, 5, 7, 7, 8, 9, 14, 20, 40)]


def run_graph(output, **inputs):
    graph = output.graph.extract_graph({output: np.float32})
    input_arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    [result] = graph.create_session(thread_count=1).run(None, input_arrays)
    return torch.from_numpy(result)


def make_proxy(feature_shape, int8=False):
    return TensorProxy(GraphBuilder().add_input("x"), RowAxis(int8), feature_shape)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - 1) / torch.arange(1, 7) + x * x,
        lambda x: torch.ones(4, 1) * x + torch.arange(6.0) + 2,
        lambda x: torch.arange(24.0).view(4, 6) + x + (x + torch.ones(4, 6)),
        lambda x: (x + torch.arange(24.0).view(4, 6)).view(x.size(0), 3, -1).unsqueeze(1).flatten(-2),
        lambda x: x.reshape(*x.shape[:-2], 24).unflatten(-1, (-1, 2)),
        lambda x: torch.stack([x[..., 1::2].sin(), x[..., :-3].cos()], dim=2),
        lambda x: F.layer_norm(F.relu(x), [6], eps=0.1),
        lambda x: torch.cat([x[..., 4:].contiguous(), torch.zeros_like(x), x], dim=-1),
        lambda x: torch.cat([x, -x], dim=1),
        torch.nn.GELU(),
        lambda x: F.linear(x.flatten(1) + torch.arange(24.0), torch.arange(48.0).view(2, 24) / 100),
    ],
)
def test_traced_operations_match_torch(function):
    x, proxy = torch.randn(5, 4, 6), function(make_proxy([4, 6]))
    torch.testing.assert_close(run_graph(proxy.value, x=x), function(x))
    assert proxy.shape[1:] == function(x).shape[1:]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(-1, 6),
        lambda x: x.flatten(0),
        lambda x: x.unsqueeze(0),
        lambda x: torch.stack([x, x]),
        lambda x: torch.cat([x, x]),
        lambda x: torch.cat([x, torch.ones(5, 4, 6)], dim=1),
        lambda x: torch.cat([x, make_proxy([4, 6])], dim=1),
        lambda x: x[0],
        lambda x: x + torch.ones(5, 4, 6),
        lambda x: x.flatten(1)[..., :6] * x,
        lambda x: x + make_proxy([4, 6]),
        lambda x: x * (x != 0),
        lambda x: x.size(0) == 1,
        lambda x: setattr(x, "data", torch.zeros(1)),
        lambda x: x.cumsum(0),
        lambda x: F.gelu(x, approximate="tanh"),
        len,
        bool,
        lambda x: x.to(torch.float16),
        lambda x: F.dropout(x),
        lambda x: F.relu(x, inplace=True),
        lambda x: F.linear(x, torch.ones(2, 6)),
        lambda x: F.layer_norm(x, [4, 6]),
    ],
)
def test_untraceable_operations_raise_tracing_error(function):
    with pytest.raises(TracingError):
        function(make_proxy([4, 6]))


@settings(max_examples=20)
@given(st.sampled_from(list(ACTIVATIONS)), st.booleans(), st.booleans(), st.integers(1, 40), st.integers(1, 40))
def test_onnx_logits_match_torch_network(activation, pre_norm, output_bias, source_length, target_length):
    network = make_random_network(activation=activation, pre_norm=pre_norm, output_bias=output_bias)
    network.requires_grad_(False)
    sources, targets = torch.randint(4, 40, (2, source_length)), torch.randint(4, 40, (2, target_length))
    sources[1, 1:] = network.pad_id
    unpadded_sources = [sources[0].tolist(), sources[1, :1].tolist()]
    decoder = OnnxDecoder(OnnxModel(network, int8=False), 1, unpadded_sources, target_length)
    torch.testing.assert_close(decoder.run_teacher_forcing(targets), network(sources, targets), atol=1e-4, rtol=1e-4)


@given(st.integers(1, 9), st.integers(2, 3000), st.sampled_from([0.01, 1, 100]))
def test_inplace_log_softmax_matches_torch(row_count, column_count, scale):
    logits = (torch.randn(row_count, column_count) * scale).index_fill(1, torch.tensor(0), -torch.inf)
    expected = logits.log_softmax(1)
    create_inplace_operator("LogSoftmax")(logits.numpy())
    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize("activation", [lambda x: x, F.relu, lambda x: F.relu(x) + np.float32(-0.1)])
def test_int8_linear_approximates_fp32_and_is_batch_invariant(activation):
    layer = torch.nn.Linear(64, 2100).requires_grad_(False)

    def apply_layer(x):
        return layer(activation(x))

    def apply_int8_layer(x):
        return run_graph(apply_layer(make_proxy([64], int8=True)).value, x=x)

    x = torch.randn(5, 64) * torch.tensor([[1], [1000], [0.001], [0], [1]])
    x[-1] = -x[-1].abs() - 1  # ReLU maps this entire row to zero
    actual, expected = apply_int8_layer(x), apply_layer(x)
    assert ((actual - expected).norm(dim=1) < 0.03 * expected.norm(dim=1)).all()
    assert torch.equal(actual, torch.cat([apply_int8_layer(row[None]) for row in x]))


@settings(max_examples=20)
@given(st.integers(1, 5), st.sampled_from([16, 48, 192]), st.booleans())
def test_int8_attention_approximates_torch(query_count, key_count, is_transposed):
    builder, kernel = GraphBuilder(), Int8Attention(32)
    kv = kernel.encode_kv(builder.add_input("k"), builder.add_input("v"))
    kv = kernel.transpose_kv(kv) if is_transposed else kv
    output = kernel.attend(builder.add_input("q"), kv, builder.add_input("mask"), is_transposed)

    torch.manual_seed(key_count)
    q, k, v = (torch.randn(2, 3, length, 32) for length in (query_count, key_count, key_count))
    k[:, :, 1] *= 2
    v *= torch.tensor([1e-3, 1, 1e3])[:, None, None] * torch.rand(key_count, 1)
    k[:, :, -2], v[:, :, -2] = 0, 0  # simulates an unused KV cache slot
    k[:, :, -1], v[:, :, -1] = 1e4, 1e6  # simulates a slot of another hypothesis
    mask = torch.where(torch.arange(key_count) < key_count - 2, 0, -1e30)
    actual = run_graph(output, q=q, k=k, v=v, mask=mask)
    expected = F.scaled_dot_product_attention(q, k, v, mask[None])
    relative_errors = (actual.view_as(expected) - expected).norm(dim=3) / expected.norm(dim=3)
    assert relative_errors.mean() < 0.03
    assert relative_errors.max() < 0.1


@pytest.mark.parametrize("int8", [True, False])
@pytest.mark.parametrize("d_model", [64, 36])
@pytest.mark.parametrize(("beam", "prune"), [(1, None), (4, 0.1), (7, None)])
def test_scores_are_bitwise_independent_of_batch_and_thread_count(int8, d_model, beam, prune, monkeypatch):
    backend, sources = OnnxBackend(make_untrained_model(d_model=d_model), int8), make_random_sources()
    expected = backend.search_batch(sources, SearchOptions(beam=beam, prune=prune, batch_size=1))
    with use_torch_threads(2):
        assert backend.search_batch(sources, SearchOptions(beam=beam, prune=prune)) == expected
        monkeypatch.setattr(backend_module, "_MIN_INTRA_OP_WEIGHT_BYTES", 0)
        assert backend.search_batch(sources[:3], SearchOptions(beam=beam, prune=prune)) == expected[:3]
        assert torch.get_num_threads() == 2


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize("output_bias", [False, True])
def test_int8_log_probs_approximate_fp32_in_teacher_forcing_and_incremental_decoding(pre_norm, output_bias):
    network = make_random_network(d_model=64, pre_norm=pre_norm, output_bias=output_bias).requires_grad_(False)
    sources, targets = torch.randint(4, 40, (3, 7)), torch.randint(4, 40, (3, 20))
    onnx_model = OnnxModel(network, int8=True)
    fp32_log_probs = network(sources, targets).log_softmax(2)
    int8_log_probs = OnnxDecoder(onnx_model, 1, sources.tolist(), 20).run_teacher_forcing(targets).log_softmax(2)
    centered_norm = (fp32_log_probs - fp32_log_probs.mean(2, keepdim=True)).norm()
    assert (int8_log_probs - fp32_log_probs).norm() < 0.12 * centered_norm  # the mean ratio is about 0.06

    decoder, active_mask = OnnxDecoder(onnx_model, 1, sources.tolist(), 1), np.ones((3, 1), bool)
    for tokens, expected in zip(targets.split(1, dim=1), int8_log_probs.unbind(1), strict=True):
        logits = decoder.decode_step(tokens.numpy(), active_mask)
        actual = torch.from_numpy(decoder.compute_log_probs(decoder.apply_row_scales(logits), normalize=True))
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("seed", [None, 7])
def test_int8_tokens_do_not_depend_on_need_scores(seed):
    """Without scores, greedy search ranks logits that lack their row scales. Sampling must still apply them."""
    backend, sources = OnnxBackend(make_untrained_model(d_model=64), int8=True), make_random_sources()
    with_scores, without_scores = (
        [best for [best] in backend.search_batch(sources, SearchOptions(beam=1, seed=seed, need_scores=need_scores))]
        for need_scores in (True, False)
    )
    assert [best.tokens for best in without_scores] == [best.tokens for best in with_scores]
    assert all(np.isnan(best.score) == (seed is None) for best in without_scores)


@pytest.mark.parametrize(("d_ff", "thread_count"), [(64, 1), (40_000, 2)])
def test_single_batch_uses_intra_op_threads_only_for_large_weights(d_ff, thread_count):
    backend = OnnxBackend(make_untrained_model(d_model=64, d_ff=d_ff), int8=True)
    onnx_model = backend.onnx_models[0]
    with use_torch_threads(2), patch.object(onnx_model, "get_sessions", wraps=onnx_model.get_sessions) as get_sessions:
        backend.search_batch([[5, 6]], SearchOptions())
    assert {call.args for call in get_sessions.call_args_list} == {(thread_count,)}


def test_creating_sessions_logs_no_warning(capfd):
    OnnxModel(make_random_network(), int8=True).get_sessions(1)
    assert capfd.readouterr().err == ""


def test_pair_scores_match_eager_backend():
    model, sources = make_untrained_model(), make_random_sources()
    pairs = list(zip(sources, reversed(sources), strict=True))
    with use_torch_threads(2):
        expected = EagerBackend(model, CPU, torch.float32).score_pairs(pairs)
        assert OnnxBackend(model, int8=False).score_pairs(pairs) == pytest.approx(expected, abs=1e-4)


def test_search_is_thread_safe_and_preserves_torch_thread_count():
    backend, sources = OnnxBackend(make_untrained_model(), int8=True), make_random_sources()

    def search_sources(sources):
        return backend.search_batch(sources, SearchOptions())

    with use_torch_threads(2), ThreadPoolExecutor(3) as pool:
        expected = search_sources(sources)
        assert list(pool.map(search_sources, [sources] * 3)) == [expected] * 3
        with ThreadPoolExecutor(1) as new_pool:
            assert new_pool.submit(torch.get_num_threads).result() == 2


@torch.inference_mode()
def test_kv_cache_reuses_slots_of_discarded_hypotheses():
    network, beam, step_count = make_random_network().requires_grad_(False), 4, 28
    decoder = OnnxDecoder(OnnxModel(network, int8=False), 1, [[5, 3]], beam)
    for _ in range(step_count):
        decoder.decode_step(torch.randint(4, 40, (1, beam)).numpy(), np.ones((1, beam), bool))
        decoder.reorder_beams(np.zeros((1, beam), int))
    assert decoder.caches[0].shape[2] == 32  # without reuse, at least step_count * beam = 112 slots


def test_telemetry_is_disabled_before_onnxruntime_starts(tmp_path):
    """Uses a mock onnxruntime module, so that no telemetry is sent even if the test fails."""
    save_model(make_untrained_model(), tmp_path / "model")
    (tmp_path / "onnxruntime.py").write_text(
        "import os\nprint(os.environ.get('ORT_DISABLE_TELEMETRY'))\n"
        "def disable_telemetry_events():\n    print('disabled', flush=True)\n    os._exit(0)\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    environment.pop("ORT_DISABLE_TELEMETRY", None)
    command = [*CLI_COMMAND, "translate", tmp_path / "model", "Hello.", "--device", "cpu"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["1", "disabled"]
