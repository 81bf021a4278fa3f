import numpy as np
import pytest
import torch

from transformer.training.step.dropout import CpuDropout, drop_tokens, dropout_generator


def test_drop_tokens_replaces_tokens_at_given_rate():
    tokens = drop_tokens(torch.full((20_000,), 5), rate=0.2, replacement_id=1, generator=np.random.SFC64(0))
    assert tokens.bincount()[[1, 5]].tolist() == pytest.approx([4000, 16_000], abs=200)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_cpu_dropout_zeroes_elements_at_given_rate_and_preserves_mean(dtype):
    dropout_generator.set(np.random.SFC64(0))
    dropout, x = CpuDropout(0.3), torch.ones(501, 399, dtype=dtype)
    first_output, second_output = dropout(x), dropout(x)
    assert (first_output == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert ((first_output == 0) & (second_output == 0)).float().mean() == pytest.approx(0.09, abs=0.005)
    assert float(first_output.max()) == pytest.approx(1 / 0.7, abs=1e-4 + torch.finfo(dtype).eps)
    assert dropout.eval()(x) is x
