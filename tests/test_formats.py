"""Models and runs that released versions saved. Never regenerate the files under tests/fixtures."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.helpers import FIXTURES_DIRECTORY, load_final_weights, read_metrics, run_cli
from transformer import Translator, UserError
from transformer.storage import load_metadata, load_model, load_tensors, save_model


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_tensor_shapes(path):
    return {name: tensor.shape for name, tensor in load_tensors(path).items()}


@pytest.mark.parametrize(
    ("fixture", "model", "precision"),
    [("v1", "run/best", "fp32"), ("v1-shortlist", "model", "fp32"), ("v1-shortlist", "model", "int8")],
)
def test_version_1_model_translates_as_when_it_was_saved(fixture, model, precision):
    translator = Translator.load(FIXTURES_DIRECTORY / fixture / model, precision=precision, device="cpu")
    expected = read_json(FIXTURES_DIRECTORY / fixture / "expected.json")
    assert translator.translate(expected["sources"]) == expected["translations"]


def test_version_1_model_keeps_its_scores_and_shortlist():
    translator = Translator.load(FIXTURES_DIRECTORY / "v1-shortlist/model", precision="fp32", device="cpu")
    expected = read_json(FIXTURES_DIRECTORY / "v1-shortlist/expected.json")
    mismatched_pairs = zip(expected["sources"], reversed(expected["translations"]), strict=True)
    assert list(translator.score(mismatched_pairs)) == pytest.approx(expected["scores"], abs=1e-4)
    shortlist, source_ids = translator.model.shortlist, translator.tokenizer.encode(expected["sources"][0])
    assert len(shortlist.common) == expected["common_token_count"]
    assert (
        sorted(shortlist.select_candidates(torch.tensor([source_ids]), 16)[0].tolist())
        == expected["first_source_candidates"]
    )


def test_saving_a_version_1_model_writes_the_same_keys_and_tensors(tmp_path):
    original, saved = FIXTURES_DIRECTORY / "v1-shortlist/model", tmp_path / "model"
    save_model(load_model(original), saved)
    assert sorted(path.name for path in saved.iterdir()) == sorted(path.name for path in original.iterdir())
    assert read_json(saved / "config.json") == read_json(original / "config.json")
    for name in ("model.safetensors", "shortlist.safetensors"):
        torch.testing.assert_close(load_tensors(saved / name), load_tensors(original / name), rtol=0, atol=0)
        assert load_metadata(saved / name)["tokenizer"] == load_metadata(original / name)["tokenizer"]


def resume_fixture_run(fixture, tmp_path, monkeypatch):
    """Resumes a copy of the run in the working directory, and checks the losses of its remaining steps."""
    monkeypatch.chdir(shutil.copytree(FIXTURES_DIRECTORY / fixture, tmp_path / fixture))
    expected = read_json("expected.json")
    result = run_cli("train", "config.yaml", "train.precision=fp32")
    assert result.exit_code == 0 and f"Resuming from step {expected['stopped_at']}." in result.stderr
    losses = [record["loss"] for record in read_metrics(Path("run")) if record["step"] > expected["stopped_at"]]
    assert losses == pytest.approx(expected["later_losses"], rel=1e-3)


def test_version_1_run_resumes(tmp_path, monkeypatch):
    resume_fixture_run("v1", tmp_path, monkeypatch)


def test_config_key_that_a_saved_run_lacks_is_compared_with_its_default(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES_DIRECTORY / "v1", tmp_path / "v1"))
    assert "consistency was 0.0, now 1.0" in run_cli("train", "config.yaml", "train.consistency=1").stderr


def test_version_1_muon_run_resumes_with_the_momentum_of_each_matrix(tmp_path, monkeypatch):
    """Muon saves one momentum tensor for each matrix shape, in the order of parameter registration."""
    resume_fixture_run("v1-muon", tmp_path, monkeypatch)
    original = FIXTURES_DIRECTORY / "v1-muon/run"
    initial, expected = load_final_weights(original), load_tensors(Path("expected_weights.safetensors"))
    for name, weight in load_final_weights(Path("run")).items():
        if weight.dim() == 2:
            assert (weight - expected[name]).norm() < 0.02 * (expected[name] - initial[name]).norm(), name

    old, new = original / "checkpoints/step-000000030.safetensors", Path("run/checkpoints/step-000000036.safetensors")
    assert read_tensor_shapes(new) == read_tensor_shapes(old)
    assert load_metadata(new)["progress"].keys() == {*load_metadata(old)["progress"], "best_step"}
    expected_record = read_json(original / "run.json") | {"finished": True}
    expected_record["config"]["data"]["train"][0] |= dict.fromkeys(
        ["encoding", "revision", "monolingual", "source_lang", "target_lang"]
    )
    expected_record["config"]["data"]["tokenizer"] = None  # these keys were added since
    expected_record["config"]["train"] |= {"copy_augmentation": 0, "replay": 0, "enforce_eager": False}
    expected_record["config"]["train"] |= {"teacher": None, "max_valid_pairs": None}
    expected_record["config"]["model"] |= {"activation": None, "class_name": None}
    assert read_json("run/run.json") == expected_record


def test_newer_format_version_is_refused(tmp_path):
    config = shutil.copytree(FIXTURES_DIRECTORY / "v1/run/best", tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(UserError, match=r"version 99.*Upgrade"):
        Translator.load(config.parent)
