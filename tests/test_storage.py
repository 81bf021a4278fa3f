"""Loading a model directory or a checkpoint file, and detecting corrupt files."""

import json
import shutil
import tomllib
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import (
    FIXTURES_DIRECTORY,
    assert_identical,
    get_demo_tokenizer,
    make_random_network,
    randomize_parameters,
    run_cli,
)
from transformer import UserError, version
from transformer.data.shortlist import Shortlist
from transformer.interop.hub import open_model
from transformer.storage import (
    get_weights,
    load_model,
    load_tensors,
    load_verified_tensors,
    save_model,
    save_tensors,
    update_model,
)
from transformer.training.state import ModelSpec

RELEASED_MODEL = FIXTURES_DIRECTORY / "v1-shortlist/model"  # has no checksums
FILE_NAMES = sorted(path.name for path in RELEASED_MODEL.iterdir())


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved") / "model"
    save_model(load_model(RELEASED_MODEL), directory)
    return directory


@pytest.fixture
def model_copy(saved_model, tmp_path):
    return shutil.copytree(saved_model, tmp_path / "run/best")


def overwrite_bytes(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


@pytest.mark.parametrize("name", ["model.safetensors", "shortlist.safetensors"])
@pytest.mark.parametrize(("has_checksum", "byte"), [(True, b"\xff"), (True, b"\0"), (False, b"\xff")])
def test_overwritten_4_kb_block_is_rejected(saved_model, tmp_path, name, has_checksum, byte):
    path = shutil.copytree(saved_model if has_checksum else RELEASED_MODEL, tmp_path / "model") / name
    overwrite_bytes(path, path.stat().st_size - 20_000, byte * 4096)
    result = run_cli("translate", path.parent, "Hi.")
    assert result.exit_code == 1 and "is corrupt" in result.stderr and name in result.stderr


def test_shortlist_without_checksum_is_rejected_if_token_ids_are_out_of_range(tmp_path):
    path = shutil.copytree(RELEASED_MODEL, tmp_path / "model") / "shortlist.safetensors"
    overwrite_bytes(path, path.stat().st_size - 40, b"\xff" * 40)  # `companions` is the last tensor
    with pytest.raises(UserError, match="token ids outside the range"):
        load_model(path.parent)


@pytest.mark.parametrize(("old", "new"), [(b"21.5", b"91.5"), (b"F32", b"I32"), (b"[2,3]", b"[3,2]"), (b"w_1", b"w_2")])
def test_header_change_that_remains_valid_json_is_rejected(tmp_path, old, new):
    path = tmp_path / "tensors.safetensors"
    save_tensors(path, {"w_1": torch.ones(2, 3)}, {"bleu": 21.5})
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match=r"header .* does not match its checksum"):
        load_verified_tensors(path)


def test_finite_tensor_whose_sum_overflows_is_accepted(tmp_path):
    tensors = {"large": torch.full((4,), 3e38), "scalar": torch.tensor(1, dtype=torch.bfloat16)}
    save_tensors(tmp_path / "tensors.safetensors", tensors)
    assert_identical(load_verified_tensors(tmp_path / "tensors.safetensors")[0], tensors)


@pytest.mark.parametrize("changes", [{"num_heads": 1}, {"activation": "gelu"}, {"pad_id": 5}])
def test_architecture_that_differs_from_the_weights_is_rejected(model_copy, changes):
    config = json.loads((model_copy / "config.json").read_text())
    config["architecture"] |= changes
    (model_copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=f"config.json has {min(changes)}="):
        load_model(model_copy)


@pytest.mark.parametrize("name", [name for name in FILE_NAMES if name != "shortlist.safetensors"])
def test_incomplete_best_model_is_rejected_instead_of_loading_last(model_copy, name):
    shutil.copytree(model_copy, model_copy.with_name("last"))
    (model_copy / name).unlink()
    with pytest.raises(UserError, match=f"best is corrupt.*{name}"):
        load_model(model_copy.parent)


@given(name=st.sampled_from(FILE_NAMES), rng=st.randoms(use_true_random=False), content=st.binary(max_size=8))
def test_randomly_corrupted_model_is_rejected_or_unchanged(saved_model, tmp_path_factory, name, rng, content):
    """Empty `content` truncates the file. Settings in config.json are editable, so they are not compared."""
    path = shutil.copytree(saved_model, tmp_path_factory.mktemp("corrupt") / "model") / name
    offset = rng.randrange(min(path.stat().st_size, rng.choice([1000, 10**6])))  # biased towards the header
    if content:
        overwrite_bytes(path, offset, content)
    else:
        path.write_bytes(path.read_bytes()[:offset])
    try:
        actual = load_model(path.parent)
    except UserError:
        return
    expected = load_model(saved_model)
    assert_identical(get_weights(actual.network), get_weights(expected.network))
    assert_identical(asdict(actual.shortlist), asdict(expected.shortlist))
    assert actual.tokenizer.files == expected.tokenizer.files
    assert actual.network.arguments | {"dropout": 0} == expected.network.arguments | {"dropout": 0}


@pytest.fixture
def run_copy(tmp_path):
    """Its checkpoint files record neither a tokenizer nor an architecture."""
    return shutil.copytree(FIXTURES_DIRECTORY / "v1/run", tmp_path / "run")


@pytest.mark.parametrize(("name", "prefix"), [("weights-000000260", ""), ("step-000000390", "weights/")])
def test_checkpoint_file_loads_with_the_other_files_of_its_run(run_copy, name, prefix, monkeypatch):
    run_model = load_model(run_copy)
    randomize_parameters(run_model.network)
    shortlist = Shortlist(torch.arange(4), torch.arange(5)[:, None], torch.ones(5, 1))
    update_model(replace(run_model, shortlist=shortlist), run_copy / "best")
    monkeypatch.chdir(run_copy / "checkpoints")
    model, tensors = open_model(f"{name}.safetensors"), load_tensors(Path(f"{name}.safetensors"))
    assert_identical(get_weights(model.network), {key: tensors[prefix + key] for key in get_weights(run_model.network)})
    assert (model.tokenizer.files, model.info) == (run_model.tokenizer.files, run_model.info)
    assert_identical(asdict(model.shortlist), asdict(shortlist))


def test_checkpoint_outside_its_run_or_missing_is_rejected(run_copy, tmp_path):
    path = run_copy / "checkpoints/step-000000390.safetensors"
    for misplaced_path in (shutil.copy(path, tmp_path), run_copy / "best/model.safetensors"):
        with pytest.raises(UserError, match="not a checkpoint inside a run directory"):
            load_model(misplaced_path)
    with pytest.raises(UserError, match="contains no saved model"):
        load_model(shutil.copytree(path.parent, tmp_path / "copy/checkpoints") / path.name)
    with pytest.raises(UserError, match=r"does not exist.*step-000000390\.safetensors, weights-000000260"):
        load_model(path.with_name("step-000000100.safetensors"))


def test_checkpoint_from_another_run_or_corrupt_is_rejected(run_copy):
    model, path = load_model(run_copy), run_copy / "checkpoints/step-000000001.safetensors"
    weights, spec = get_weights(model.network), ModelSpec.from_model(model)
    for tensors, metadata, message in [
        (
            weights,
            {"model": replace(spec, tokenizer_files=get_demo_tokenizer().files).to_json()},
            "different tokenizer",
        ),
        (weights, {"model": replace(spec, architecture=spec.architecture | {"num_heads": 1}).to_json()}, "num_heads=1"),
        (weights, {"tokenizer": get_demo_tokenizer().compute_fingerprint()}, "different models"),
        (get_weights(make_random_network()), {}, "state dict mismatch"),
    ]:
        save_tensors(path, tensors, metadata)
        with pytest.raises(UserError, match=f"belongs to another run.*{message}"):
            load_model(path)
    save_tensors(path, weights, {"model": spec.to_json()})
    load_model(path)
    overwrite_bytes(path, path.stat().st_size - 100, b"\0" * 100)
    with pytest.raises(UserError, match=r"is corrupt.*checksum"):
        load_model(path)


def test_weights_record_the_package_version(saved_model, tmp_path, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert load_verified_tensors(saved_model / "model.safetensors")[1]["version"] == project["version"]
    monkeypatch.setattr(version.metadata, "version", {"transformer": "7.0"}.get)
    assert version.get_package_version.__wrapped__() == project["version"]  # in a checkout
    monkeypatch.setattr(version, "_PROJECT_FILE", tmp_path / "pyproject.toml")
    assert version.get_package_version.__wrapped__() == "7.0"  # installed
