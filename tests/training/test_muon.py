import pytest
import torch
from torch.optim._muon import _zeropower_via_newtonschulz

from transformer.training.step import muon
from transformer.training.step.muon import Muon, get_block_row_count, orthogonalize_matrices


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (32, 32)])
@pytest.mark.parametrize("min_singular_value", [1, 0.02])
def test_orthogonalization_keeps_singular_vectors_and_maps_singular_values_near_one(dtype, shape, min_singular_value):
    u, _, vh = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = u * torch.linspace(1, min_singular_value, min(shape)) @ vh
    scaled_matrices = torch.stack([1e-6 * matrix, 1e6 * matrix, 0 * matrix])
    *nonzero_results, zero_result = orthogonalize_matrices(scaled_matrices, dtype).float()
    for result in nonzero_results:
        projected = u.T @ result @ vh.T
        singular_values = projected.diag().sort().values
        # In bf16, rounding errors can map the largest singular value of the input to below 0.45.
        assert singular_values[0] > (0.45 if dtype == torch.float32 else 0.25)
        assert singular_values[1] > 0.45 and singular_values[-1] < 1.6
        off_diagonal = projected - projected.diag().diag()
        assert off_diagonal.norm() < 0.2 * projected.norm()
    assert not zero_result.any()


@pytest.mark.parametrize(
    ("shape", "token_count", "expected_row_count"),
    [
        ((512, 512), 1800, 64),
        ((2048, 512), 4000, 128),
        ((2048, 512), 25_000, 2048),
        ((384, 128), 4000, 384),
        ((96, 96), 1000, 96),
        ((509, 512), 1000, 509),
    ],
)
def test_block_row_count_grows_with_batch_token_count(shape, token_count, expected_row_count):
    assert get_block_row_count(shape, token_count) == expected_row_count


@pytest.mark.parametrize(
    ("shapes", "block_row_count"), [([(8, 24), (24, 8), (8, 24)], 24), ([(128, 96), (192, 80)], 64)]
)
def test_muon_matches_torch_muon_on_each_block(monkeypatch, shapes, block_row_count):
    def orthogonalize_with_torch(matrices, dtype, gain):
        coefficients = 3.4445, -4.775, 2.0315
        return gain * torch.stack([_zeropower_via_newtonschulz(matrix, coefficients, 5, 1e-7) for matrix in matrices])

    def copy_blocks(matrices):
        return [block.detach().clone() for matrix in matrices for block in matrix.split(block_row_count)]

    monkeypatch.setattr(muon, "orthogonalize_matrices", orthogonalize_with_torch)
    monkeypatch.setattr(muon, "_CPU_CHUNK_ELEMENTS", 1)
    parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    reference_blocks, initial_blocks = copy_blocks(parameters), copy_blocks(parameters)
    optimizer = Muon(parameters, 0.1, torch.float32, token_count=1000)
    reference_optimizer = torch.optim.Muon(
        reference_blocks, lr=0.1, weight_decay=0.1, momentum=Muon.MOMENTUM, adjust_lr_fn="match_rms_adamw"
    )
    for group in optimizer.param_groups:
        group["lr"] = 0.1
    for _ in range(3):
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        block_gradients = copy_blocks(parameter.grad for parameter in parameters)
        for block, gradient in zip(reference_blocks, block_gradients, strict=True):
            block.grad = gradient
        optimizer.step()
        reference_optimizer.step()
    for actual, expected, initial in zip(copy_blocks(parameters), reference_blocks, initial_blocks, strict=True):
        assert (actual - expected).norm() < 0.05 * (expected - initial).norm()  # torch.optim.Muon computes in bf16
