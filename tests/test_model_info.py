import json
import math
import shutil
from dataclasses import replace

import pytest
import yaml
from markdown_it import MarkdownIt
from safetensors import safe_open
from safetensors.torch import save_file

from tests.helpers import FIXTURES_DIRECTORY, make_untrained_model, read_metrics, run_cli
from tests.interop.marian_models import save_random_marian_model
from transformer.storage import load_tensors, save_model

RUN = FIXTURES_DIRECTORY / "v1-muon/run"


def read_info(model):
    result = run_cli("info", model, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def count_saved_parameters(model_directory):
    with safe_open(model_directory / "model.safetensors", "pt") as file:
        return sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118


def export_card(model, output_directory):
    """Return the front matter and the Markdown."""
    assert run_cli("export", model, output_directory, "--format", "marian").exit_code == 0
    _, front_matter, body = (output_directory / "README.md").read_text("utf-8").split("---\n", 2)
    return yaml.safe_load(front_matter), body


def test_info_of_a_run_matches_its_files():
    info, config = read_info(RUN), json.loads((RUN / "best/config.json").read_text())
    best = max(read_metrics(RUN, "valid_bleu"), key=lambda record: (record["valid_bleu"], -record["valid_loss"]))
    assert info["parameter_count"] == count_saved_parameters(RUN / "best")
    assert config["architecture"].items() <= info["architecture"].items()
    assert config["decode"].items() <= info["decode"].items()
    assert all(info[key] == best[key] for key in ("step", "valid_bleu", "valid_loss"))
    assert [info[x] for x in ("run_steps", "directions", "shortlist", "version")] == [30, [["en", "de"]], False, None]
    text = run_cli("info", RUN).stdout
    for fact in ["en to de", f"{info['parameter_count']:,}", f"{best['step']} of 30", f"loss {best['valid_loss']:.3f}"]:
        assert fact in text
    assert "Step          30 of 30\n" in run_cli("info", RUN / "last").stdout


def test_info_of_a_copied_model_reports_its_shortlist_and_version(tmp_path):
    path = shutil.copytree(FIXTURES_DIRECTORY / "v1-shortlist/model", tmp_path / "model") / "model.safetensors"
    save_file(load_tensors(path), tmp_path / "weights", {"notes": json.dumps({"version": "0.0.7"})})
    (tmp_path / "weights").replace(path)
    info = read_info(path.parent)
    assert (info["shortlist"], info["version"], info["run_steps"]) == (True, "0.0.7", None)
    assert "transformer 0.0.7" in run_cli("info", path.parent).stdout


@pytest.mark.parametrize(("name", "step"), [("weights-000000260", 260), ("step-000000390", 390)])
def test_step_of_a_checkpoint_is_read_from_its_name(name, step):
    info = read_info(FIXTURES_DIRECTORY / f"v1/run/checkpoints/{name}.safetensors")
    assert (info["step"], info["run_steps"], info["valid_bleu"]) == (step, 390, None)
    assert info["parameter_count"] == count_saved_parameters(FIXTURES_DIRECTORY / "v1/run/last")


def test_model_card_has_the_facts_of_info_and_no_local_path(tmp_path):
    info = read_info(RUN)
    front_matter, body = export_card(RUN, tmp_path / "export")
    assert (front_matter["language"], front_matter["pipeline_tag"]) == (["en", "de"], "translation")
    assert f"{info['parameter_count']:,}" in body and f"loss {info['valid_loss']:.3f}" in body
    assert "v1-muon" not in body and str(tmp_path) not in body
    exported_info = read_info(tmp_path / "export")
    assert (exported_info["step"], exported_info["directions"]) == (None, [["en", "de"]])


@pytest.mark.filterwarnings("ignore:Recommended")
def test_info_and_card_of_an_opus_mt_model_list_its_tags_and_the_usage_code_runs(tmp_path, monkeypatch):
    marian_model, tokenizer = save_random_marian_model(tmp_path / "marian", language_tags=[">>nld<<", ">>por<<"])
    info = read_info(tmp_path / "marian")
    assert (info["language_tags"], info["step"], info["valid_bleu"]) == ([">>nld<<", ">>por<<"], None, None)
    assert info["architecture"]["d_model"] == marian_model.config.d_model
    front_matter, body = export_card(tmp_path / "marian", tmp_path / "export")
    assert {"nl", "pt"} <= set(front_matter["language"]) and ">>nld<< >>por<<" in body

    namespace = {}
    exec(next(token.content for token in MarkdownIt().parse(body) if token.info == "python"), namespace)
    # Returning the input shows what the model was given. A random model would generate up to its length limit.
    monkeypatch.setattr(type(marian_model), "generate", lambda model, input_ids, **inputs: input_ids)
    expected = tokenizer.batch_decode(tokenizer([">>por<< A dog."]).input_ids, skip_special_tokens=True)
    assert namespace["translate_sentences"](tmp_path / "export", ["A dog."], ">>por<<") == expected
    assert expected[0].startswith(">>por<<")


def test_text_from_a_model_stays_text_in_its_card_and_in_info(tmp_path):
    model, label = make_untrained_model(), "x\n```\n---\n# <b>[link](x)\x1b[2J"
    directions = [("no", "pt-BR"), ("en", label)]
    save_model(replace(model, info=model.info.model_copy(update={"directions": directions})), tmp_path / "model")
    front_matter, body = export_card(tmp_path / "model", tmp_path / "export")
    assert front_matter["language"] == ["no", "pt", "en"]
    assert [token.type for token in MarkdownIt().parse(body) if "link" in token.content] == ["fence"]
    first_line = run_cli("info", tmp_path / "model").stdout.splitlines()[0]
    assert first_line.endswith(r"no to pt-BR, en to x\n```\n---\n# <b>[link](x)\x1b[2J")
    assert read_info(tmp_path / "model")["directions"] == list(map(list, directions))
