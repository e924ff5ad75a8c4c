"""The folder of a training run's checkpoints. No torch.

The Trainer writes a checkpoint file by file, so one counts only once its held-out scores stand beside it.
"""

import json
import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

from carrylens.errors import CarrylensError
from carrylens.storage import write_atomically

_SCORES = "held_out.json"
# Needed only to go on training, and twice the size of the weights.
_OPTIMIZER_FILES = ("optimizer*", "pytorch_model_fsdp*")
_NOT_THE_MODEL = ("optimizer", "pytorch_model_fsdp", "scheduler", "scaler", "rng_state", "trainer_", "training_args")


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    @property
    def steps(self) -> list[int]:
        """Those of the whole checkpoints, in order."""
        return sorted(int(file.parent.name.rpartition("-")[2]) for file in self.folder.glob(f"checkpoint-*/{_SCORES}"))

    def to_resume(self) -> Path | None:
        """The last checkpoint. Without its optimizer, the Trainer would silently start Adam and the schedule again."""
        if not self.steps:
            return None
        path = self.path(self.steps[-1])
        optimizer = next(path.glob("optimizer*"), path / "optimizer.pt")
        archives = [optimizer, path / "scheduler.pt", *path.glob("rng_state*")]
        damaged = [file for file in archives if not (file.is_dir() or zipfile.is_zipfile(file))]
        if damaged or not _is_json(path / "trainer_state.json"):
            raise CarrylensError(
                f"Training cannot go on from {path}: {damaged[0].name if damaged else 'trainer_state.json'} is missing "
                f"or damaged. Put it back, or remove {self.folder} to train from the start."
            )
        return path

    def complete(self, step: int, scores: list[dict[str, Any]]) -> None:
        for file in self.path(step).iterdir():
            if file.is_file():
                with file.open("rb+") as opened:
                    os.fsync(opened.fileno())
        write_atomically(self.path(step) / _SCORES, json.dumps(scores))
        for earlier in self.steps[:-1]:
            self.drop_optimizer(earlier)

    def drop_optimizer(self, step: int) -> None:
        for file in (file for pattern in _OPTIMIZER_FILES for file in self.path(step).glob(pattern)):
            shutil.rmtree(file) if file.is_dir() else file.unlink()

    def scores(self) -> list[dict[str, Any]]:
        return [row for step in self.steps for row in json.loads((self.path(step) / _SCORES).read_text())]

    def losses(self) -> list[dict[str, Any]]:
        history = json.loads((self.path(self.steps[-1]) / "trainer_state.json").read_text())["log_history"]
        return [{name: entry[name] for name in ("step", "loss", "learning_rate")} for entry in history]

    def publish(self, out: Path) -> None:
        """Put the last model in `out`. Its config comes last, so that a folder which loads is whole."""
        files = [file for file in self.path(self.steps[-1]).iterdir() if file.name != _SCORES]
        for file in sorted(files, key=lambda file: file.name == "config.json"):
            if file.is_file() and not file.name.startswith(_NOT_THE_MODEL):
                (out / file.name).unlink(missing_ok=True)
                try:
                    os.link(file, out / file.name)
                except OSError:
                    shutil.copy(file, out / file.name)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _is_json(file: Path) -> bool:
    try:
        json.loads(file.read_bytes())
    except (OSError, ValueError):
        return False
    return True
