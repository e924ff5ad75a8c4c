"""Turning a hub id or a folder into local files, with an error that a user can act on when that fails."""

import re
from pathlib import Path

from huggingface_hub import errors, get_token, snapshot_download, try_to_load_from_cache

from carrylens.engine.settings import DEFAULT_MODEL
from carrylens.errors import CarrylensError

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
# Loading from the downloaded folder, never by name, means that no pickle is read and no conversion is requested.
WEIGHT_FILES = ["model*.safetensors"]
ADAPTER_FILE = "adapter_model.safetensors"


def holds_all_weights(folder: Path) -> bool:
    """Asking the hub for weights that the cache holds would, without a network, cost half a minute of retries."""
    names = [file.name for file in folder.glob(WEIGHT_FILES[0]) if file.exists()]
    shards = re.search(r"-of-([0-9]+)\.", names[0]) if names else None
    return len(names) == (int(shards[1]) if shards else 1)


def fetch(name: str, revision: str | None, patterns: list[str]) -> tuple[Path, str | None]:
    """Return the folder that holds the files, and its hub commit if it has one."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise CarrylensError(f"{name} is a folder, which has no revisions. Leave out --revision.")
        return folder, None
    try:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # The hub's client lets its HTTP library's own errors through.
        # A cache that transformers filled lacks files that are never read, such as a licence.
        cached = _cached_folder(name, revision) if patterns == SMALL_FILES else None
        if cached is None:
            raise CarrylensError(_cause(name, revision, error)) from error
        folder = cached
    return folder, folder.name


def only_cached_commit(name: str) -> str | None:
    """A loaded model does not know its commit. If the cache holds only one, it came from that."""
    folder = None if Path(name).is_dir() else _cached_folder(name, None)
    return folder.name if folder and len(list(folder.parent.iterdir())) == 1 else None


def _cached_folder(name: str, revision: str | None) -> Path | None:
    try:
        found = [
            try_to_load_from_cache(name, file, revision=revision) for file in ("config.json", "adapter_config.json")
        ]
    except errors.HFValidationError:
        return None
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def _cause(name: str, revision: str | None, error: BaseException) -> str:
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    kinds = {kind.__name__ for each in chain for kind in type(each).__mro__}
    words = " ".join(map(str, chain))
    statuses = {getattr(getattr(each, "response", None), "status_code", None) for each in chain}
    if "GatedRepoError" in kinds:
        return f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
    if "RevisionNotFoundError" in kinds:
        return f"{name} has no revision {revision!r}. Give one of its branches or commits."
    if "ProxyError" in kinds or 407 in statuses:
        return f"A proxy refused the download of {name}. Check HTTPS_PROXY and its password, or give a folder."
    if 429 in statuses:
        return f"The hub has limited your requests, so {name} cannot be fetched. Wait a few minutes, or log in."
    if 403 in statuses and get_token():
        return f"Your token has no right to read {name}. Give it that right on the hub, or run `hf auth login` again."
    if kinds & {"RepositoryNotFoundError", "HFValidationError"} or statuses & {401, 403, 404}:
        return (
            f"There is no folder {name!r}, and the hub has no such model that you may read. Check the spelling (an id "
            f"looks like {DEFAULT_MODEL}); for a private model, run `hf auth login` first."
        )
    if kinds & {"RemoteProtocolError", "ReadError"} or "Consistency check failed" in words:
        return f"The download of {name} was cut short. Run the command again; finished files are kept."
    return (
        f"Cannot download {name}, and the cache does not hold all of it ({type(error).__name__}). Check the network "
        "and the free disk space, or give a folder that holds the model."
    )
