import re
from pathlib import Path

import pytest

from transformer import UserError
from transformer.config import Config, Corpus, find_recipes, load_config
from transformer.training.learning_rate import get_peak_learning_rate, get_schedule_factor

MINIMAL_YAML = "data: {source_lang: no, target_lang: en, train: corpus}\ntrain:\n  max_steps: 5\n"


def load_yaml_config(tmp_path, text, *overrides):
    path = tmp_path / "custom.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(str(path), overrides)


def test_scalars_are_converted_to_schema_types(tmp_path):
    config = load_yaml_config(
        tmp_path, "\ufeff" + MINIMAL_YAML + "  eps: 1e-9\n  compile: no\n  batch_tokens: 25_000\nmodel:\n"
    )
    assert (config.data.source_lang, config.train.eps, config.train.compile) == ("no", 1e-9, False)
    assert (config.train.batch_tokens, config.output) == (25_000, "runs/custom")


def test_overrides_parse_lists_and_null_and_keep_strings_verbatim(tmp_path):
    config = load_yaml_config(
        tmp_path, MINIMAL_YAML, "output=a #1: b", "data.train=[a, {path: b, weight: 2}]", "train.clip_norm=null"
    )
    assert config.output == "a #1: b"
    assert [(corpus.path, corpus.weight) for corpus in config.data.train] == [("a", 1), ("b", 2)]
    assert config.train.clip_norm is None


def test_budget_override_replaces_recipe_budget():
    train_config = load_config("base", ["train.max_minutes=3"]).train
    assert (train_config.max_steps, train_config.max_minutes) == (None, 3)
    train_config = load_config("multi30k", ["train.max_steps=7"]).train
    assert (train_config.max_steps, train_config.max_minutes) == (7, None)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (MINIMAL_YAML + "  learning_rte: 1", [], "'learning_rte'. Did you mean 'learning_rate'"),
        (MINIMAL_YAML, ["modle.d_model=8"], "'modle'. Did you mean 'model'"),
        (MINIMAL_YAML, ["train.max_steps=many"], "train.max_steps.*'many'"),
        (MINIMAL_YAML, ["train.max_minutes=nan"], "train.max_minutes"),
        (MINIMAL_YAML, ["train.max_steps=null"], "set a training budget"),
        (MINIMAL_YAML, ["max_minutes=3"], r"Did you mean 'train\.max_minutes'"),
        (MINIMAL_YAML, ["max_steps"], "key=value"),
        (MINIMAL_YAML, ["data.train.weight=2"], "entire value of train"),
        (MINIMAL_YAML, ["data.train={source: a}"], "source and target"),
        (MINIMAL_YAML, ["data.train={path: a, encoding: base64}"], "unknown text encoding.*'base64'"),
        (MINIMAL_YAML, ["data.train={hub: a, encoding: utf-16}"], "encoding applies only to path"),
        (MINIMAL_YAML, ["data.train={path: a, revision: main}"], "revision applies only to hub"),
        (MINIMAL_YAML + "  max_steps: 6", [], "duplicate key 'max_steps'"),
        ("data: [", [], "not valid"),
        ("# é".encode("latin-1"), [], "UTF-8"),
        ("", [], "must contain a YAML mapping"),
        pytest.param("a: " + "[" * 2000, [], "nested", id="deep"),
        pytest.param("#" * 1_000_001, [], "exceeds 1,000,000 bytes", id="large"),
        ("a: !!python/object/apply:os.getcwd []", [], "not valid"),
    ],
)
def test_invalid_config_error_names_the_cause(tmp_path, text, overrides, message):
    with pytest.raises(UserError, match=message):
        load_yaml_config(tmp_path, text, *overrides)


@pytest.mark.parametrize("name", find_recipes())
def test_every_recipe_loads(name):
    required_overrides = ["data.source_lang=fi", "data.target_lang=sv", "data.train=corpus", "train.init_from=model"]
    required_overrides.append("train.teacher=model")
    assert load_config(name, required_overrides).data.train == [Corpus(path="corpus")]


@pytest.mark.parametrize(("name", "d_model"), [("base", 512), ("big", 1024), ("big-enfr", 1024)])
def test_paper_recipe_learning_rate_matches_equation_3(name, d_model):
    train_config = load_config(name).train
    for step in (1, 100, 3999, 4000, 4001, 50_000, 100_000):
        budget_fraction = (step - 0.5) / train_config.max_steps
        learning_rate = get_peak_learning_rate(train_config, d_model) * get_schedule_factor(
            train_config, step, budget_fraction
        )
        assert learning_rate == pytest.approx(d_model**-0.5 * min(step**-0.5, step * 4000**-1.5))


def test_every_key_is_documented_once():
    page = (Path(__file__).parents[1] / "docs/configuration.md").read_text(encoding="utf-8")
    keys = list(Corpus.model_fields)
    for name, field in Config.model_fields.items():
        keys += [f"{name}.{key}" for key in getattr(field.annotation, "model_fields", [])] or [name]
    assert sorted(re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE)) == sorted(keys)


def test_section_in_python_overrides_changes_only_its_keys():
    train_config = load_config("multi30k", {"train": {"max_steps": 3}}).train
    assert (train_config.max_steps, train_config.max_minutes, train_config.batch_tokens) == (3, None, 1500)
