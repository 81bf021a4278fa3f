import json
import logging
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.helpers import FIXTURES_DIRECTORY
from transformer import Translator
from transformer.data.demo import generate_demo_pairs

settings.register_profile(
    "fast", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("fast")


def pytest_configure(config):
    """Tests and their subprocesses use neither the network nor the user's caches.

    This runs before collection, because the Hugging Face libraries read their variables at import.
    """
    cache_directory = tempfile.TemporaryDirectory()
    config.add_cleanup(cache_directory.cleanup)
    os.environ["TRANSFORMER_CACHE"] = str(Path(cache_directory.name, "transformer"))
    os.environ["HF_HOME"] = str(Path(cache_directory.name, "hub"))
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.pop("PYTHONUNBUFFERED", None)  # it would hide a missing flush
    os.environ["OMP_NUM_THREADS"] = "1"  # the test models are too small to benefit from intra-op parallelism
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _skip_learning_curve(monkeypatch):
    """Plotting takes a quarter of a small run's time. Runs in fixtures of a wider scope still plot."""
    monkeypatch.setattr("transformer.training.metrics_logger.MetricsLogger._plot_learning_curve", lambda _: None)


@pytest.fixture
def warning_messages():
    """The package's logged warnings. `caplog` would miss them after a command has turned propagation off."""
    messages, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("transformer")
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("requires a CUDA GPU")


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    """A run directory that contains the committed demo model, without its shortlist.

    The weights of a model trained here would depend on the CPU, and so would the translations that tests assert.
    """
    run_directory = tmp_path_factory.mktemp("demo") / "run"
    ignore_shortlist = shutil.ignore_patterns("shortlist.*")
    shutil.copytree(FIXTURES_DIRECTORY / "v1-shortlist/model", run_directory / "best", ignore=ignore_shortlist)
    records = [{"source": source, "target": target} for source, target in generate_demo_pairs("test")]
    (run_directory / "test.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return run_directory


@pytest.fixture(scope="session")
def translator(demo_run):
    return Translator.load(demo_run, precision="fp32", device="cpu")
