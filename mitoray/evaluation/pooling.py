"""One assessment of what several models made of their own images, as the folds' models do."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from mitoray.evaluation.scores import Assessment, Evaluation, list_notes, summarise
from mitoray.numerics import logit, sigmoid

NEARLY_SURE = 1e-9


def pool_assessments(parts: Sequence[Assessment], notes: list[str]) -> Assessment:
    """Joins assessments. Each model's odds are scaled so that its threshold falls on their mean."""
    threshold = fmean(part.evaluation.threshold for part in parts)
    outcomes = []
    for part in parts:
        shift = logit(threshold) - logit(part.evaluation.threshold)
        for outcome in part.outcomes:
            log_odds = logit(np.float64(outcome.scores).clip(NEARLY_SURE, 1 - NEARLY_SURE))
            outcomes.append(replace(outcome, scores=sigmoid(log_odds + shift)))
    evaluations = [part.evaluation for part in parts]
    images = [row for own in evaluations for row in own.by_image]
    seen = sum(own.seen_in_training for own in evaluations)
    values = summarise(outcomes, images, threshold) | {
        "detections": [row for own in evaluations for row in own.detections],
        "model": ", ".join(own.model for own in evaluations),
        "seen_in_training": seen,
        "notes": notes + list_notes([outcome.sample for outcome in outcomes], images, seen),
    }
    return Assessment(Evaluation.model_validate(values), outcomes)
