import json
import threading
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from tests.helpers import assert_identical, read_metrics, run_cli, write_corpus
from tests.interop.helpers import run_cli_checked
from tests.interop.mock_hub import DISCONNECT, REPO_ID, STALL, MockHub
from tests.interop.opus_mt_files import write_opus_mt_model
from transformer import Translator
from transformer.data.demo import generate_demo_pairs
from transformer.errors import UserError
from transformer.interop.hub import open_model
from transformer.storage import get_weights

pytestmark = pytest.mark.filterwarnings("ignore:Recommended")


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("opus-mt") / "model"
    write_opus_mt_model(directory)
    return directory


@pytest.fixture
def hub(model_directory, tmp_path, monkeypatch):
    """Point huggingface_hub at a mock server and an empty cache. It reads its environment variables only on import."""
    server = MockHub({path.name: path.read_bytes() for path in model_directory.iterdir()} | {"tf_model.h5": b"unused"})
    for name, value in {
        "ENDPOINT": server.endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_ETAG_TIMEOUT": 10,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's retry backoff
    monkeypatch.chdir(tmp_path)
    huggingface_hub.close_session()
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.stop_event.set()
        server.shutdown()
    huggingface_hub.close_session()


def assert_hub_model_is_loaded(model_directory):
    actual, expected = open_model(REPO_ID), open_model(model_directory)
    assert_identical(get_weights(actual.network), get_weights(expected.network))
    assert actual.info == expected.info


def get_requested_files(hub):
    return {path.rpartition("/")[2] for path in hub.requested_paths if "/resolve/" in path}


def test_commands_accept_a_hub_id(hub, model_directory, tmp_path):
    write_corpus(tmp_path / "memory", generate_demo_pairs("train")[:100])
    hub_result, local_result = (run_cli_checked("translate", name, "A dog.") for name in (REPO_ID, model_directory))
    assert hub_result.stdout == local_result.stdout
    result = run_cli_checked("evaluate", REPO_ID, "--source", "memory.en", "--reference", "memory.de", "--beam", 1)
    assert "BLEU" in result.stdout
    overrides = ["data.train=memory", "data.source_lang=en", "data.target_lang=de", "train.max_steps=4"]
    log = run_cli_checked("train", "finetune", f"train.init_from={REPO_ID}", *overrides).stderr
    before, after = read_metrics(tmp_path / "runs/finetune", "valid_bleu")
    assert after["valid_loss"] < before["valid_loss"] and f"{before['valid_bleu']:.2f} before" in log
    assert Translator.load("runs/finetune").tokenizer.files == open_model(model_directory).tokenizer.files


def test_only_safetensors_weights_are_downloaded_if_the_repository_has_both_formats(hub, tmp_path):
    write_opus_mt_model(tmp_path / "converted", "2020 converted to safetensors")
    hub.files["model.safetensors"] = (tmp_path / "converted/model.safetensors").read_bytes()
    assert_hub_model_is_loaded(tmp_path / "converted")
    assert get_requested_files(hub) == hub.files.keys() - {"pytorch_model.bin", "tf_model.h5"}


def test_cached_model_loads_without_a_request_while_the_hub_stalls(hub, model_directory):
    open_model(REPO_ID)
    hub.failures, hub.requested_paths = {"": STALL}, []
    assert_hub_model_is_loaded(model_directory)
    assert hub.requested_paths == []


def test_cached_bin_file_is_used_while_the_hub_is_down(hub, model_directory):
    hub.files["model.safetensors"] = b"not cached"
    huggingface_hub.snapshot_download(REPO_ID, ignore_patterns="*.safetensors")
    hub.failures = {"": (503, {})}
    assert_hub_model_is_loaded(model_directory)


def test_partial_cache_is_completed_without_downloading_other_weights(hub, model_directory):
    hub.files["model.safetensors"] = b"not cached"
    huggingface_hub.hf_hub_download(REPO_ID, "pytorch_model.bin")
    assert_hub_model_is_loaded(model_directory)


def test_snapshot_without_an_optional_file_of_the_repository_is_completed(hub, model_directory):
    huggingface_hub.snapshot_download(REPO_ID, ignore_patterns="tokenizer_config.json")
    assert_hub_model_is_loaded(model_directory)


@pytest.mark.parametrize("file_name", ["tokenizer_config.json", "pytorch_model.bin"])
def test_interrupted_download_is_completed_by_the_next_load(hub, model_directory, file_name):
    hub.failures = {file_name: (500, {})}
    with pytest.raises(UserError, match="HTTP 500"):
        open_model(REPO_ID)
    hub.failures = {}
    assert_hub_model_is_loaded(model_directory)


def test_cached_revision_is_used_until_config_json_is_downloaded_again(hub):
    open_model(REPO_ID)
    hub.commit = "b" * 40
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | {"num_beams": 2}).encode()
    assert open_model(REPO_ID).info.decode.beam == 6
    huggingface_hub.hf_hub_download(REPO_ID, "config.json")
    assert open_model(REPO_ID).info.decode.beam == 2


@pytest.mark.parametrize(
    ("failures", "message"),
    [
        ({"/api/": (429, {})}, "rate limit is exceeded (HTTP 429)"),
        ({"/resolve/": (429, {})}, "rate limit is exceeded (HTTP 429)"),
        ({"/resolve/": (401, {"X-Error-Code": "GatedRepo"})}, "is gated. Request access at http://127.0.0.1"),
        ({"/resolve/": (403, {"X-Error-Code": "GatedRepo"})}, "is gated"),
        ({"": (401, {"X-Error-Message": "Invalid credentials in Authorization header"})}, "authentication failed"),
        ({"": (403, {"X-Error-Message": "Blocked by policy"})}, "HTTP 403 (Blocked by policy)"),
        ({"": (503, {})}, "HTTP 503. Retry later"),
        ({"": (200, {}, b"<html>Captive portal</html>")}, "no valid response"),
        ({"": DISCONNECT}, "Check the connection"),
    ],
)
def test_download_error_names_its_cause(hub, failures, message):
    hub.failures = failures
    result = run_cli("translate", REPO_ID, "A dog.")
    assert result.exit_code == 1 and message in result.stderr and "Check the name" not in result.stderr


def test_download_times_out_if_the_hub_stalls(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    hub.failures = {"": STALL}
    assert "Timeout" in run_cli("translate", REPO_ID, "A dog.").stderr


def test_offline_mode_is_named_as_the_cause(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in run_cli("translate", REPO_ID, "A dog.").stderr


def test_unknown_repository_is_reported(hub):
    assert "does not exist or is private" in run_cli("translate", "Helsinki-NLP/opus-mt-xx-yy", "A dog.").stderr


def test_repository_of_another_model_type_is_rejected_before_any_download(hub):
    del hub.files["source.spm"]
    assert "is not a MarianMTModel: missing source.spm" in run_cli("import", REPO_ID, "native").stderr
    assert not get_requested_files(hub)


def test_local_helsinki_nlp_directory_shadows_only_the_models_that_it_contains(hub, model_directory, tmp_path):
    Path("Helsinki-NLP").mkdir()
    assert_hub_model_is_loaded(model_directory)
    write_opus_mt_model(tmp_path / REPO_ID, "tc-big safetensors")
    assert open_model(REPO_ID).network.arguments["activation"] == "relu"


@pytest.mark.parametrize(
    ("name", "message"),
    [("runs/mymodle", "does not exist"), ("models/opus-mt-en-de", "transformer import models/opus-mt-en-de")],
)
def test_mistyped_path_is_not_sent_to_the_hub(hub, name, message):
    Path("models").mkdir()
    assert message in run_cli("translate", name, "A dog.").stderr
    assert hub.requested_paths == []
