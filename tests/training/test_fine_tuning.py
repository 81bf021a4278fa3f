"""Replay of general pairs during fine-tuning, and what a fine-tuned model inherits."""

import json
import shutil
from unittest import mock

import pytest

from tests.helpers import (
    FIXTURES_DIRECTORY,
    assert_identical,
    load_final_weights,
    make_small_overrides,
    run_cli,
    write_corpus,
)
from transformer.data.demo import generate_demo_pairs
from transformer.storage import load_model
from transformer.training.step.collate import StepCollator
from transformer.training.trainer import Trainer

DOMAIN_PAIRS = [(f"The cat opens {number} doors.", f"Die Katze öffnet {number} Türen.") for number in range(60)]


@pytest.fixture(scope="module")
def parent_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("parent") / "run"
    assert run_cli("train", "demo", *make_small_overrides(run)).exit_code == 0
    return run


def fine_tune(parent, output, *overrides):
    """Returns the command's result, and the source token ids of each pair that was trained on."""
    sources, collate_step = [], StepCollator.collate_step

    def record_sources(self, store, pair_indices, step):
        sources.extend(store.get_pair(index)[0] for index in pair_indices)
        return collate_step(self, store, pair_indices, step)

    corpus = write_corpus(output.parent / "domain", DOMAIN_PAIRS)
    arguments = [f"train.init_from={parent}", f"output={output}", "data.source_lang=en", "data.target_lang=de"]
    arguments += [f"data.train={corpus}", "train.max_steps=6", "train.batch_tokens=200", "train.copy_augmentation=0"]
    with mock.patch.object(StepCollator, "collate_step", record_sources):
        return run_cli("train", "finetune", *arguments, "train.device=cpu", *overrides), sources


def select_general_sources(sources, parent):
    return set(map(load_model(parent).tokenizer.decode, sources)) - {source for source, _ in DOMAIN_PAIRS}


def test_parent_corpus_is_replayed_and_its_score_is_reported(parent_run, tmp_path):
    result, sources = fine_tune(parent_run, tmp_path / "run")
    general_sources = select_general_sources(sources, parent_run)
    assert len(general_sources) > 10 and general_sources <= {source for source, _ in generate_demo_pairs("train")[:150]}
    assert f"General BLEU, on 7 held-out pairs of {parent_run}: " in result.stderr
    assert not list(tmp_path.rglob("replay.*"))
    assert not select_general_sources(fine_tune(parent_run, tmp_path / "other", "train.replay=0")[1], parent_run)


def test_parent_without_corpus_is_interpolated_and_keeps_its_shortlist(tmp_path):
    parent = FIXTURES_DIRECTORY / "v1-shortlist/model"
    result, sources = fine_tune(parent, tmp_path / "run")
    assert "is interpolated with" in result.stderr and "general text was not measured" in result.stderr
    assert not select_general_sources(sources, parent)
    initial, best, last = (
        load_final_weights(parent.parent, "model"),
        *(load_final_weights(tmp_path / "run", x) for x in ("best", "last")),
    )
    name, tokenizer = "embedding.weight", load_model(parent).tokenizer
    unseen_id, frequent_id = tokenizer.encode("The")[0], tokenizer.encode("Katze")[0]
    best_change, last_change = (best[name] - initial[name]).norm(dim=1), (last[name] - initial[name]).norm(dim=1)
    assert best_change[unseen_id] == 0 < last_change[unseen_id]
    assert 0.5 < best_change[frequent_id] / last_change[frequent_id] < 1
    model, parent_shortlist = load_model(tmp_path / "run"), load_model(parent).shortlist
    assert {*parent_shortlist.common.tolist(), *model.tokenizer.encode("öffnet Türen")} <= {
        *model.shortlist.common.tolist()
    }
    assert_identical(model.shortlist.companions[:, : parent_shortlist.companions.size(1)], parent_shortlist.companions)


def test_changed_parent_corpus_is_not_replayed(parent_run, tmp_path):
    record_path = shutil.copytree(parent_run, tmp_path / "parent") / "run.json"
    record_path.write_text(json.dumps(json.loads(record_path.read_text()) | {"data_fingerprint": "other"}))
    result, _ = fine_tune(tmp_path / "parent/best", tmp_path / "run")
    assert result.exit_code == 0 and "have changed" in result.stderr and "is interpolated with" in result.stderr


@pytest.mark.parametrize("directory", [".", "best"])  # replay, and interpolation
def test_resuming_is_exact_without_the_parent(parent_run, tmp_path, directory):
    parent, overrides = (
        shutil.copytree(parent_run / directory, tmp_path / "parent"),
        ["train.save_every=3", "train.copy_augmentation=1"],
    )
    fine_tune(parent, tmp_path / "expected", *overrides)
    run_step = Trainer._run_step

    def fail_at_step_4(self, *arguments):
        if self.state.step == 4:
            raise InterruptedError
        run_step(self, *arguments)

    with mock.patch.object(Trainer, "_run_step", fail_at_step_4):
        fine_tune(parent, tmp_path / "run", *overrides)
    shutil.rmtree(parent)
    result, _ = fine_tune(parent, tmp_path / "run", *overrides)
    assert "Resuming from step 3" in result.stderr and ("General BLEU" in result.stderr) == (directory == ".")
    for name in ("last", "best"):
        assert_identical(*(load_final_weights(tmp_path / run, name) for run in ("run", "expected")))
