"""Turning a hub id or a folder into local files, with an error that a user can act on when that fails."""

import re
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from carrylens.defaults import DEFAULT_MODEL
from carrylens.errors import CarrylensError

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
# Loading from the downloaded folder, never by name, means that no pickle is read and no conversion is requested.
WEIGHT_FILES = ["model*.safetensors"]


def holds_all_weights(folder: Path) -> bool:
    """Asking the hub for weights that the cache holds would, without a network, cost half a minute of retries."""
    names = [file.name for file in folder.glob(WEIGHT_FILES[0]) if file.exists()]
    shards = re.search(r"-of-([0-9]+)\.", names[0]) if names else None
    return len(names) == (int(shards[1]) if shards else 1)


def fetch(name: str, revision: str | None, patterns: list[str]) -> tuple[Path, str | None]:
    """The folder that holds the files, and its hub commit if it has one."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise CarrylensError(f"{name} is a folder, which has no revisions. Leave out --revision.")
        return folder, None
    unknown = (
        f"There is no folder {name!r}, and the hub has no such model that you may read. Check the spelling (an id "
        f"looks like {DEFAULT_MODEL}); for a private model, run `hf auth login` first."
    )
    try:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except errors.GatedRepoError as error:
        raise CarrylensError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CarrylensError(f"{name} has no revision {revision!r}. Give one of its branches or commits.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CarrylensError(unknown) from error
    except OSError as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if response is not None and response.status_code in (401, 403, 404):
            raise CarrylensError(unknown) from error
        raise CarrylensError(
            f"Cannot download {name}, and the cache does not hold all of it ({type(error).__name__}). "
            "Check the network and the free disk space, or give a folder that holds the model."
        ) from error
    return folder, folder.name
