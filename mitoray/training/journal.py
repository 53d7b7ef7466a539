"""The trials of one study: a small file each, from which a search resumes."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from mitoray.classifiers.settings import Kind, Parameters
from mitoray.common.files import write_atomically
from mitoray.search.trials import Trial
from mitoray.training.objective import Progress


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        paths = sorted(folder.glob("trial-*.json"))
        self.trials = [Trial.model_validate_json(path.read_bytes()) for path in paths]

    def add(self, kind: Kind, searcher: str, parameters: Parameters, end: Progress | str) -> None:
        """`end` is the last fold's progress, or the error that stopped the trial."""
        done = None if isinstance(end, str) else end
        trial = Trial(
            number=max((trial.number for trial in self.trials), default=0) + 1,
            classifier=kind,
            searcher=searcher,
            parameters=parameters,
            score=float(np.mean(done.fold_scores)) if done else None,
            fold_scores=done.fold_scores if done else [],
            seconds=round(done.seconds, 2) if done else 0,
            error=None if done else str(end),
        )
        if done:
            content = safetensors.numpy.save({"logits": done.logits})
            write_atomically(self._path(trial, ".safetensors"), content)
        write_atomically(self._path(trial, ".json"), trial.model_dump_json(indent=1))
        self.trials.append(trial)

    def finished(self, kind: Kind, searcher: str | None = None) -> list[Trial]:
        return [
            trial
            for trial in self.trials
            if trial.classifier == kind
            and trial.score is not None
            and searcher in (None, trial.searcher)
        ]

    def find(self, kind: Kind, parameters: Parameters) -> Trial | None:
        return next((t for t in self.finished(kind) if t.parameters == parameters), None)

    def logits(self, trial: Trial) -> np.ndarray:
        return safetensors.numpy.load_file(self._path(trial, ".safetensors"))["logits"]

    def _path(self, trial: Trial, suffix: str) -> Path:
        return self.folder / f"trial-{trial.number:06}{suffix}"
