"""Brings the trials of a run in format 1 up to date."""

import numpy as np

from mitoray.training.journal import Journal
from mitoray.training.space import PLAIN_ROWS
from mitoray.training.study import Study


def upgrade_journal(journal: Journal, study: Study) -> None:
    """Such trials lack the row settings, and their scores include the segmenter's logit."""
    for index, trial in enumerate(journal.trials):
        if PLAIN_ROWS.keys() <= trial.parameters.keys():
            continue
        changes: dict[str, object] = {"parameters": trial.parameters | PLAIN_ROWS}
        if trial.score is not None:
            logits = journal.logits(trial)
            scores = [study.fold_score(logits, fold) for fold in study.folds]
            changes |= {"fold_scores": scores, "score": float(np.mean(scores))}
        journal.trials[index] = trial.model_copy(update=changes)
        journal.write(journal.trials[index])
