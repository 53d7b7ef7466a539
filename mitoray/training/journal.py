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

    def add(self, kind: Kind, searcher: str, parameters: Parameters, end: Progress | str) -> Trial:
        """`end` is the last fold's progress, or the error that stopped the trial."""
        ran = None if isinstance(end, str) else end
        trial = Trial(
            number=self.trials[-1].number + 1 if self.trials else 1,
            classifier=kind,
            searcher=searcher,
            parameters=parameters,
            score=float(np.mean(ran.fold_scores)) if ran and ran.complete else None,
            fold_scores=ran.fold_scores if ran else [],
            seconds=round(ran.seconds, 2) if ran else 0,
            error=None if ran else str(end),
        )
        if ran and ran.complete:
            content = safetensors.numpy.save({"logits": ran.logits})
            write_atomically(self._path(trial, ".safetensors"), content)
        self.write(trial)
        self.trials.append(trial)
        return trial

    def write(self, trial: Trial) -> None:
        write_atomically(self._path(trial, ".json"), trial.model_dump_json(indent=1))

    def finished(self, kind: Kind, searcher: str | None = None) -> list[Trial]:
        """Those that were stopped early too, but none that failed."""
        return [
            trial
            for trial in self.trials
            if trial.classifier == kind and not trial.error and searcher in (None, trial.searcher)
        ]

    def find(self, kind: Kind, parameters: Parameters) -> Trial | None:
        scored = (trial for trial in self.finished(kind) if trial.score is not None)
        return next((trial for trial in scored if trial.parameters == parameters), None)

    def logits(self, trial: Trial) -> np.ndarray:
        return safetensors.numpy.load(self._path(trial, ".safetensors").read_bytes())["logits"]

    def _path(self, trial: Trial, suffix: str) -> Path:
        return self.folder / f"trial-{trial.number:06}{suffix}"
