"""Downloading a `MarianMTModel` repository from the Hugging Face Hub into the Hub cache."""

from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from transformer.errors import UserError
from transformer.interop import marian


def fetch_snapshot(repo_id: str) -> Path:
    """Return the model's directory in the Hub cache. The Hub is contacted only if the cached copy is incomplete."""
    try:
        return _find_cached_snapshot(repo_id) or _download_snapshot(repo_id)
    except UserError:
        raise
    except Exception as error:  # huggingface_hub and its HTTP library have no common exception base class
        raise UserError(
            f"{repo_id} is not a local directory, and downloading it from the Hugging Face Hub failed: "
            f"{_describe_failure(error, repo_id)}"
        ) from None


def _find_cached_snapshot(repo_id: str) -> Path | None:
    for weights_file in marian.WEIGHT_FILES:
        file_names = [*marian.CONFIG_AND_TOKENIZER_FILES, weights_file]
        try:
            snapshot = huggingface_hub.snapshot_download(repo_id, allow_patterns=file_names, local_files_only=True)
        except errors.LocalEntryNotFoundError:
            continue
        # The client detects an incomplete snapshot only if it has also cached the repository's file listing.
        if not marian.find_missing_files([name for name in file_names if Path(snapshot, name).exists()]):
            return Path(snapshot)
    return None


def _download_snapshot(repo_id: str) -> Path:
    """Download file by file, because `snapshot_download` lists the repository without a timeout."""
    info = huggingface_hub.HfApi().model_info(repo_id, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    remote_files = [sibling.rfilename for sibling in info.siblings or []]
    if missing_files := marian.find_missing_files(remote_files):
        raise UserError(f"The Hub repository {repo_id} is not a MarianMTModel: missing {', '.join(missing_files)}.")
    # The first download resolves the main branch to a commit, which names the snapshot directory.
    snapshot = Path(huggingface_hub.hf_hub_download(repo_id, "config.json")).parent
    weights_files = [name for name in marian.WEIGHT_FILES if name in remote_files]  # many repositories have both
    weights_file = next((name for name in weights_files if (snapshot / name).exists()), weights_files[0])
    # Required files come after optional ones, so that an interrupted download never looks complete.
    for name in (*marian.CONFIG_AND_TOKENIZER_FILES, weights_file):
        if name in remote_files:
            huggingface_hub.hf_hub_download(repo_id, name, revision=snapshot.name)
    return snapshot


def _describe_failure(error: BaseException, repo_id: str) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # the client reports most HTTP and network errors as a cache miss
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, and the Hub cache has no complete copy. Unset it to download the model."
    if isinstance(error, errors.GatedRepoError):
        return f"the repository is gated. Request access at {constants.ENDPOINT}/{repo_id}, then run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the repository does not exist or is private. Check the name, or run `hf auth login`."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            return "the rate limit is exceeded (HTTP 429). Retry later, or run `hf auth login` for a higher limit."
        if status == HTTPStatus.UNAUTHORIZED:
            return "authentication failed (HTTP 401). Check HF_TOKEN, or run `hf auth login`."
        detail = f" ({error.server_message})" if error.server_message else ""
        advice = " Retry later." if status >= HTTPStatus.INTERNAL_SERVER_ERROR else ""
        return f"{constants.ENDPOINT} returned HTTP {status}{detail}.{advice}"
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    if isinstance(error, OSError | errors.HFValidationError):  # such as a full disk, or an invalid repository name
        return f"{first_line}."
    return f"no valid response from {constants.ENDPOINT} ({type(error).__name__}: {first_line}). Check the connection."
