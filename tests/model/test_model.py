import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.helpers import make_random_network, randomize_parameters
from transformer import (
    DecoderLayer,
    EncoderLayer,
    MultiHeadAttention,
    PositionalEncoding,
    Transformer,
    scaled_dot_product_attention,
)


def convert_to_torch_state_dict(layer, get_tensor):
    """Return `get_tensor(parameter)` for the parameters of `layer`, with the keys and layout of the torch.nn layer."""
    attentions = {"self_attn": layer.self_attention}
    residual_blocks = [layer.around_self_attention, layer.around_feed_forward]
    if isinstance(layer, DecoderLayer):
        attentions["multihead_attn"] = layer.cross_attention
        residual_blocks.insert(1, layer.around_cross_attention)
    modules = {"linear1": layer.feed_forward.w_1, "linear2": layer.feed_forward.w_2}
    modules |= {f"norm{number}": block.norm for number, block in enumerate(residual_blocks, 1)}
    modules |= {f"{name}.out_proj": attention.w_o for name, attention in attentions.items()}
    state_dict = {}
    for attribute in ("weight", "bias"):
        for name, module in modules.items():
            state_dict[f"{name}.{attribute}"] = get_tensor(getattr(module, attribute))
        for name, attention in attentions.items():
            projections = attention.w_q, attention.w_k, attention.w_v
            tensors = [get_tensor(getattr(projection, attribute)) for projection in projections]
            state_dict[f"{name}.in_proj_{attribute}"] = torch.cat(tensors)
    return state_dict


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize("layer_type", ["encoder", "decoder"])
def test_layer_outputs_and_gradients_match_torch(layer_type, pre_norm):
    layer_class, reference_class = {
        "encoder": (EncoderLayer, nn.TransformerEncoderLayer),
        "decoder": (DecoderLayer, nn.TransformerDecoderLayer),
    }[layer_type]
    layer = randomize_parameters(layer_class(24, 4, 40, 0.0, pre_norm)).double()
    reference_layer = reference_class(24, 4, 40, 0.0, batch_first=True, norm_first=pre_norm).double()
    reference_layer.load_state_dict(convert_to_torch_state_dict(layer, lambda parameter: parameter))
    source, target = (torch.randn(3, length, 24, dtype=torch.double, requires_grad=True) for length in (7, 5))
    source_mask = torch.arange(7) < torch.tensor([[7], [4], [1]])

    if layer_type == "encoder":
        inputs = [source]
        actual = layer(source, source_mask[:, None])
        expected = reference_layer(source, src_key_padding_mask=~source_mask)
    else:
        inputs, future_mask = [source, target], torch.ones(5, 5, dtype=torch.bool).triu(1)
        actual = layer(target, source, memory_mask=source_mask[:, None])
        expected = reference_layer(target, source, tgt_mask=future_mask, memory_key_padding_mask=~source_mask)
    torch.testing.assert_close(actual, expected)

    output_gradient = torch.randn_like(actual)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, output_gradient, retain_graph=True),
        torch.autograd.grad(expected, inputs, output_gradient, retain_graph=True),
    )
    actual.backward(output_gradient)
    expected.backward(output_gradient)
    actual_gradients = convert_to_torch_state_dict(layer, lambda parameter: parameter.grad)
    expected_gradients = {name: parameter.grad for name, parameter in reference_layer.named_parameters()}
    torch.testing.assert_close(actual_gradients, expected_gradients)


@given(st.integers(1, 6), st.integers(1, 6), st.integers(1, 9))
def test_scaled_dot_product_attention_matches_torch(query_count, key_count, d_k):
    q, k, v = torch.randn(2, query_count, d_k), torch.randn(2, key_count, d_k), torch.randn(2, key_count, 3)
    mask = torch.rand(2, query_count, key_count) < 0.6
    output, weights = scaled_dot_product_attention(q, k, v, mask)
    torch.testing.assert_close(output, F.scaled_dot_product_attention(q, k, v, mask))
    torch.testing.assert_close(weights.sum(-1), mask.any(-1).float())
    assert not weights[~mask].any()


@pytest.mark.parametrize("d_model", [8, 7])
def test_positional_encoding_matches_sinusoid_formula_at_any_length(d_model):
    encodings = PositionalEncoding(d_model)(torch.zeros(1, 20_000, d_model))[0]
    for position in (0, 1, 57, 19_999):
        angles = [position / 10000 ** (i // 2 * 2 / d_model) for i in range(d_model)]
        expected = [math.cos(angle) if i % 2 else math.sin(angle) for i, angle in enumerate(angles)]
        assert encodings[position].tolist() == pytest.approx(expected, abs=1e-3)


def test_default_network_has_base_model_parameter_count():
    vocab_size, d_model, d_ff = 37_000, 512, 2048
    attention_size = 4 * (d_model * d_model + d_model)
    feed_forward_size = 2 * d_model * d_ff + d_ff + d_model
    norm_size = 2 * d_model
    encoder_layer_size = attention_size + feed_forward_size + 2 * norm_size
    decoder_layer_size = 2 * attention_size + feed_forward_size + 3 * norm_size
    expected_count = vocab_size * d_model + 6 * encoder_layer_size + 6 * decoder_layer_size
    with torch.device("meta"):
        network = Transformer(vocab_size)
    assert sum(parameter.numel() for parameter in network.parameters()) == expected_count
    assert network.encoder.layers[0].self_attention.num_heads == 8
    builtin_classes = nn.MultiheadAttention | nn.TransformerEncoderLayer
    assert not any(isinstance(module, builtin_classes) for module in network.modules())


def test_logits_are_independent_of_future_tokens_and_source_padding():
    network = make_random_network()
    original_logits = network(torch.tensor([[5, 6, 7]]), torch.tensor([[2, 8, 9]]))
    modified_logits = network(torch.tensor([[5, 6, 7, 0, 0]]), torch.tensor([[2, 8, 30]]))
    torch.testing.assert_close(modified_logits[:, :2], original_logits[:, :2])
    assert not torch.allclose(modified_logits[:, 2], original_logits[:, 2])


def test_d_model_must_be_multiple_of_num_heads():
    with pytest.raises(ValueError, match="multiple of num_heads"):
        MultiHeadAttention(10, 4)
