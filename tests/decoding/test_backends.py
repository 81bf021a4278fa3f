"""Every backend computes the model's own code, or raises UnsupportedModelError."""

import copy
import math
import re
import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import assert_identical, make_untrained_model, randomize_parameters, run_cli
from tests.mock_graphs import use_mock_graphs
from transformer import MultiHeadAttention, Transformer, Translator, UnsupportedModelError, UserError
from transformer.data.shortlist import Shortlist
from transformer.decoding.backend import SearchOptions
from transformer.decoding.cuda.backend import CudaBackend
from transformer.decoding.eager import EagerBackend
from transformer.decoding.factory import BackendOptions, create_backend
from transformer.decoding.onnx.backend import OnnxBackend
from transformer.model import attention as attention_module

CPU = torch.device("cpu")
SOURCES = [[5, 6, 7, 8, 9], [30], [11, 12, 13]]
# How to construct each backend, and the tolerance of its mean log-probabilities.
BACKENDS = {
    "eager": (lambda model: EagerBackend(model, CPU, torch.float32), 1e-4),
    "cuda on a CPU mock": (use_mock_graphs()(lambda model: CudaBackend(model, CPU, torch.float32)), 1e-4),
    "onnx fp32": (lambda model: OnnxBackend(model, int8=False), 1e-4),
    "onnx int8": (lambda model: OnnxBackend(model, int8=True), 0.15),
    "cuda": (lambda model: create_backend(model, BackendOptions("fp32", "cuda")), 1e-3),
}
ALL_BACKENDS = [pytest.param(name, marks=[pytest.mark.gpu] if name == "cuda" else []) for name in BACKENDS]


class ScaledAttention(MultiHeadAttention):
    def project(self, query, key, value):
        q, k, v = super().project(query, key, value)
        return 2 * q, F.layer_norm(k, k.shape[-1:]), v * -1.5 + 0.3


class ScaledEmbeddingTransformer(Transformer):
    def embed(self, tokens, positions=None):
        x = self.positional_encoding(self.embedding(tokens) / 0.5 - 0.1, positions)
        return torch.linspace(-2, 2, self.d_model, device=x.device) * x


class LearnedPositionsTransformer(Transformer):
    def embed(self, tokens, positions=None):
        positions = torch.arange(tokens.size(-1), device=tokens.device) if positions is None else positions
        return self.embedding(tokens) + F.embedding(positions, self.embedding.weight)


class TypeCheckingAttention(MultiHeadAttention):
    def split_heads(self, x):
        x = -x if isinstance(x, torch.Tensor) else x
        return x.view(*x.shape[:-1], self.num_heads, -1)


class TanhAttention(MultiHeadAttention):
    def project(self, query, key, value):
        q, k, v = super().project(query, key, value)
        return q, k, torch.tanh(3 * v)


class InPlaceEmbeddingTransformer(Transformer):
    def embed(self, tokens, positions=None):
        x = alias = super().embed(tokens, positions)
        alias *= -1
        return x


class RotaryAttention(MultiHeadAttention):
    """Takes positions from the length dimension, which only padded tensors have."""

    def project(self, query, key, value):
        def rotate(x):
            angles = torch.arange(x.size(-3), device=x.device)[:, None, None]
            first, second = x.chunk(2, dim=-1)
            return x * angles.cos() + torch.cat([-second, first], dim=-1) * angles.sin()

        q, k, v = super().project(query, key, value)
        return rotate(q), rotate(k), v


class PaddedOnlyAttention(MultiHeadAttention):
    def project(self, query, key, value):
        _batch_size, _length, _d_model = query.shape
        return super().project(query, key, value)


class ScaledLogitsTransformer(Transformer):
    def forward(self, source, target):
        return 2 * super().forward(source, target)


def apply_subclasses(model, *subclasses):
    """A copy of `model` with the same weights, whose modules are instances of `subclasses`."""
    network = copy.deepcopy(model.network)
    for subclass in subclasses:
        for module in network.modules():
            if type(module) is subclass.__base__:
                module.__class__ = subclass
    return replace(model, network=network)


@torch.no_grad()
def score_with_forward(model, source, target):
    tokenizer = model.tokenizer
    logits = model.network(torch.tensor([[*source, tokenizer.eos_id]]), torch.tensor([[tokenizer.bos_id, *target]]))[0]
    logits[:, tokenizer.banned_ids] = -torch.inf
    return -F.cross_entropy(logits, torch.tensor([*target, tokenizer.eos_id])).item()


def assert_agrees_with_forward(backend, model, tolerance):
    """Returns the pairs that were compared, and their scores."""
    results = backend.search_batch(SOURCES, SearchOptions(beam=3, max_length=6))
    pairs = [(source, best.tokens) for source, (best, *_) in zip(SOURCES, results, strict=True)]
    expected = [score_with_forward(model, *pair) for pair in pairs]
    assert [best.score for best, *_ in results] == pytest.approx(expected, abs=tolerance)
    assert backend.score_pairs(pairs) == pytest.approx(expected, abs=tolerance)
    return pairs, expected


@pytest.fixture
def model():
    return make_untrained_model(d_model=32)


@pytest.mark.parametrize("backend_name", ALL_BACKENDS)
@pytest.mark.parametrize(
    "subclasses",
    [
        [ScaledAttention],
        [TypeCheckingAttention],
        [ScaledEmbeddingTransformer],
        [LearnedPositionsTransformer],
        [ScaledAttention, ScaledEmbeddingTransformer],
    ],
    ids=lambda subclasses: "+".join(subclass.__name__ for subclass in subclasses),
)
def test_backend_computes_an_edited_projection_and_embedding(model, subclasses, backend_name):
    create, tolerance = BACKENDS[backend_name]
    edited = apply_subclasses(model, *subclasses)
    pairs, scores = assert_agrees_with_forward(create(edited), edited, tolerance)
    # A backend that ignored the edit would have failed.
    assert [score_with_forward(model, *pair) for pair in pairs] != pytest.approx(scores, abs=2 * tolerance)


@pytest.mark.parametrize(("subclass", "operation"), [(TanhAttention, "tanh"), (InPlaceEmbeddingTransformer, "mul_")])
def test_operation_that_onnx_lacks_is_named_and_the_factory_falls_back_to_eager(
    model, subclass, operation, warning_messages
):
    edited = apply_subclasses(model, subclass)
    with pytest.raises(UnsupportedModelError, match=operation):
        OnnxBackend(edited, int8=True)
    backend = create_backend(edited, BackendOptions(device="cpu"))
    assert re.search(f"{operation}.*eager backend", warning_messages[0])
    assert_agrees_with_forward(backend, edited, 1e-4)


@pytest.mark.parametrize("subclass", [RotaryAttention, PaddedOnlyAttention, ScaledLogitsTransformer])
@pytest.mark.parametrize(
    "options",
    [
        BackendOptions("int8"),
        BackendOptions("fp32", "cpu"),
        BackendOptions("bf16", "cpu"),
        BackendOptions("fp32", "cpu", enforce_eager=True),
        pytest.param(BackendOptions(device="cuda"), marks=pytest.mark.gpu),
    ],
)
def test_edit_that_incremental_decoding_cannot_reproduce_is_refused(model, subclass, options):
    with pytest.raises(UnsupportedModelError, match="treat each token independently"):
        create_backend(apply_subclasses(model, subclass), options)


def test_command_refuses_an_edit_to_equation_1_that_only_large_scores_show(demo_run, monkeypatch):
    original = attention_module.scaled_dot_product_attention
    monkeypatch.setattr(
        attention_module, "scaled_dot_product_attention", lambda q, *rest: original(q.clamp(-7, 7), *rest)
    )
    result = run_cli("translate", demo_run, "The dog sleeps.")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "differs from equation 1" in result.stderr


@pytest.mark.parametrize("backend_name", ALL_BACKENDS)
def test_layers_that_share_modules_have_separate_kv_caches(model, backend_name):
    model.network.decoder.layers.append(model.network.decoder.layers[0])
    create, tolerance = BACKENDS[backend_name]
    assert_agrees_with_forward(create(model), model, tolerance)


def test_deleting_the_onnx_backend_frees_its_sessions_without_the_garbage_collector(model):
    backend = OnnxBackend(model, int8=True)
    session = weakref.ref(backend.onnx_models[0].get_sessions(1)[1])
    del backend
    assert session() is None


def test_reduced_matmul_precision_is_not_reported_as_an_edit():
    model = make_untrained_model(d_model=512)
    torch.set_float32_matmul_precision("medium")
    try:
        backend = create_backend(model, BackendOptions("fp32", "cpu"))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_agrees_with_forward(backend, model, 1e-3)


def test_shortlist_does_not_bypass_an_edited_output_layer(model):
    vocab_size = len(model.tokenizer)
    shortlist = Shortlist(torch.arange(32), torch.arange(vocab_size).int()[:, None], torch.ones(vocab_size, 1))
    model.network.generator = randomize_parameters(nn.Linear(32, vocab_size)).eval()
    model.network.generator.bias.data[200] = 20
    assert_agrees_with_forward(OnnxBackend(replace(model, shortlist=shortlist), int8=True), model, 0.15)


@pytest.mark.parametrize(
    ("options", "expected_class"),
    [
        (BackendOptions(device="cpu"), OnnxBackend),
        (BackendOptions("int8"), OnnxBackend),
        (BackendOptions("fp32", "cpu"), OnnxBackend),
        (BackendOptions("bf16", "cpu"), EagerBackend),
        (BackendOptions(device="cpu", enforce_eager=True), EagerBackend),
        pytest.param(BackendOptions(), CudaBackend, marks=pytest.mark.gpu),
        pytest.param(BackendOptions(enforce_eager=True), EagerBackend, marks=pytest.mark.gpu),
    ],
)
def test_factory_selects_the_backend_and_leaves_the_network_unchanged(model, options, expected_class):
    original = copy.deepcopy(model.network)
    backend = create_backend(model, options)
    assert type(backend) is expected_class
    assert_agrees_with_forward(backend, model, 0.15)
    assert backend.search_batch([], SearchOptions()) == backend.score_pairs([]) == []
    assert_identical(model.network.state_dict(), original.state_dict())
    assert all(parameter.requires_grad for parameter in model.network.parameters())


@pytest.mark.parametrize("backend_name", ALL_BACKENDS)
def test_attention_weights_come_from_the_edited_projection(model, backend_name):
    edited = apply_subclasses(model, ScaledAttention)
    [weights] = BACKENDS[backend_name][0](edited).compute_attention([([5, 6], [7])])
    x = edited.network.embed(torch.tensor([5, 6, model.tokenizer.eos_id]))
    q, k, _ = edited.network.encoder.layers[0].self_attention.project(x, x, x)
    expected = (torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.size(-1))).softmax(-1)
    torch.testing.assert_close(weights.encoder[0], expected, atol=1e-4, rtol=0)
    assert (weights.decoder.shape, weights.cross.shape) == ((1, 2, 2, 2), (1, 2, 2, 3))


def test_invalid_options_are_refused(model, demo_run):
    with pytest.raises(UserError, match="enforce_eager"):
        Translator.load(demo_run, precision="int8", enforce_eager=True)
    with pytest.raises(ValueError, match="beam=1, not beam=4"):
        SearchOptions(seed=1)
    model.network.train()
    with pytest.raises(ValueError, match="evaluation mode"):
        create_backend(model, BackendOptions())
