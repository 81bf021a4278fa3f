import io
import pickle
import random
import tracemalloc
import zipfile
from collections import Counter

import pytest
import torch

from tests.helpers import assert_identical
from tests.interop.opus_mt_files import MockStorage, MockTensor, serialize_legacy_checkpoint
from transformer.interop.checkpoint import read_state_dict

STORAGE = MockStorage("1", 6, torch.arange(6.0).numpy().tobytes())
MATRIX = MockTensor(STORAGE, (2, 3), (3, 1))
LEGACY_FILE = serialize_legacy_checkpoint({"weight": MATRIX})
LEGACY_MAGIC_NUMBER = LEGACY_FILE[:15]
both_formats = pytest.mark.parametrize("use_zip", [False, True], ids=["legacy", "zip"])


class PickledCall:
    def __init__(self, function, *arguments):
        self.function, self.arguments = function, arguments

    def __reduce__(self):
        return self.function, self.arguments


def serialize_with_torch(value, use_zip):
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=use_zip)
    return buffer.getvalue()


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content):
        (tmp_path / "pytorch_model.bin").write_bytes(content)
        return read_state_dict(tmp_path / "pytorch_model.bin")

    return write_and_read


def test_legacy_test_file_is_valid_for_the_unrestricted_torch_loader(read_content):
    expected = {"weight": torch.arange(6.0).view(2, 3)}
    assert_identical(torch.load(io.BytesIO(LEGACY_FILE), "cpu", weights_only=False), expected)
    assert_identical(read_content(LEGACY_FILE), expected)


@both_formats
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_views_and_shared_storages_are_restored(read_content, use_zip, dtype):
    state_dict = torch.nn.Linear(5, 7, dtype=dtype).state_dict(keep_vars=True)
    weight = state_dict["weight"].detach()
    state_dict |= {"transposed": weight.T, "slice": weight[2:, 1::2], "scalar": weight[3, 4], "empty": torch.empty(0)}
    actual = read_content(serialize_with_torch(state_dict, use_zip))
    assert_identical(actual, state_dict)
    assert actual["transposed"].data_ptr() == actual["weight"].data_ptr()
    assert not actual["weight"].requires_grad


@both_formats
def test_pickled_code_is_not_executed(read_content, use_zip, tmp_path):
    content = serialize_with_torch({"weight": PickledCall(open, str(tmp_path / "executed"), "w")}, use_zip)
    with pytest.raises(ValueError, match=r"non-tensor objects.*open"):
        read_content(content)
    assert not (tmp_path / "executed").exists()


@both_formats
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"weight": PickledCall(bytearray, 2**28)}, "non-tensor objects.*bytearray"),
        ({"weight": torch.ones(1).expand(2**20, 2**20)}, "declares 4,398,046,511,104 bytes"),
        (dict.fromkeys(map(str, range(100)), torch.ones(10_000)), "declares 4,000,000 bytes"),
        ({"model": {"weight": torch.ones(1)}}, "non-tensor objects"),
        ([torch.ones(1)], "non-tensor objects"),
        ({("a", "b"): torch.ones(1)}, "invalid operands"),
        ({"weight": torch.ones(1, dtype=torch.int8)}, "unsupported dtype"),
    ],
    ids=["bytearray", "zero strides", "aliases", "nested", "list", "tuple key", "int8"],
)
def test_unsupported_contents_are_rejected(read_content, use_zip, value, message):
    with pytest.raises(ValueError, match=message):
        read_content(serialize_with_torch(value, use_zip))


def serialize_with_matrix(tensor):
    return serialize_legacy_checkpoint({"weight": MATRIX, "other": tensor})


def make_compressed_zip(byte_count, compression):
    buffer = io.BytesIO(serialize_with_torch({"weight": torch.ones(1)}, use_zip=True))
    with zipfile.ZipFile(buffer, "a", compression) as archive:
        archive.writestr("archive/data/1", bytes(byte_count))
    return buffer.getvalue()


MALFORMED_FILES = {
    "empty": (b"", "no torch.save header"),
    "plain pickle": (pickle.dumps({}), "no torch.save header"),
    "Git LFS pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
    "truncated": (LEGACY_FILE[:-1], "truncated"),
    "huge storage": (serialize_with_matrix(MockTensor(MockStorage("2", 2**40, b""), (1,), (1,))), "declares"),
    "storage size mismatch": (serialize_with_matrix(MockTensor(MockStorage("2", 1, bytes(8)), (1,), (1,))), "has 2"),
    "conflicting storages": (serialize_with_matrix(MockTensor(MockStorage("1", 9, b""), (9,), (1,))), "disagree"),
    "view out of bounds": (serialize_with_matrix(MockTensor(STORAGE, (2, 3), (3, 1), offset=1)), "exceeds"),
    "negative stride": (serialize_with_matrix(MockTensor(STORAGE, (2,), (-1,))), "non-negative"),
    "missing stride": (serialize_with_matrix(MockTensor(STORAGE, (2, 3), (1,))), "2 dimensions and 1 strides"),
    "storage without data": (serialize_legacy_checkpoint({"weight": MATRIX}, storage_keys=[]), "storage keys"),
    "huge memo index": (LEGACY_MAGIC_NUMBER + b"Nr\x00\x00\x00\x01.", "exhausted"),
    "huge string": (LEGACY_MAGIC_NUMBER + b"X\xff\xff\xff\x7f", "expected 2147483647 bytes"),
    "INST opcode": (LEGACY_MAGIC_NUMBER + b"(ibuiltins\nprint\n.", "unsupported opcode INST"),
    "zip bomb": (make_compressed_zip(10**6, zipfile.ZIP_DEFLATED), "declares"),
    "bzip2 entry": (make_compressed_zip(4, zipfile.ZIP_BZIP2), "compression method"),
}


@pytest.mark.parametrize(("content", "message"), MALFORMED_FILES.values(), ids=MALFORMED_FILES)
def test_malformed_file_is_rejected_without_a_large_allocation(read_content, content, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"pytorch_model.bin .*{message}"):
            read_content(content)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**23


@both_formats
@pytest.mark.filterwarnings("ignore")
def test_mutated_file_loads_or_raises_value_error(read_content, use_zip):
    original = serialize_with_torch({"weight": torch.ones(2, 3)}, use_zip=True) if use_zip else LEGACY_FILE
    rng, outcomes = random.Random(0), Counter()
    for _ in range(200):
        content = bytearray(original)
        content[rng.randrange(len(content))] = rng.randrange(256)
        try:
            read_content(content)
            outcomes["loaded"] += 1
        except ValueError as error:
            assert str(error).startswith("pytorch_model.bin is corrupt")
            outcomes["rejected"] += 1
    assert outcomes["loaded"] and outcomes["rejected"]
