"""Sets the thresholds of a run of train.py on validation fields, and ships it as `pretrained`.

python pretraining/publish.py RUN FIELDS, where FIELDS holds the P0_ fields of MiDeSeC. They set
the thresholds, the error rates and the scale of the probabilities, and no weight of a network.
"""

import argparse
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mitoray.data.discovery import read_folders
from mitoray.data.samples import Sample, count_positives
from mitoray.evaluation.counts import measure_errors
from mitoray.evaluation.metrics import Ranking, choose_threshold, label_candidates, match_outcome
from mitoray.evaluation.scores import assess, predict
from mitoray.inference.bundle import PRETRAINED, Bundle, Manifest, open_bundle, write_bundle
from mitoray.inference.candidates import Cells
from mitoray.inference.grading import ErrorRates
from mitoray.inference.pipeline import Pipeline
from mitoray.inference.quality import QualityLimits
from mitoray.io.images import Raster
from mitoray.numerics import logit, sigmoid
from mitoray.training.config import merge_settings
from mitoray.training.ensembles import fit_calibration
from mitoray.training.run import Run

SHIPPED = Path(__file__).parents[1] / "mitoray" / PRETRAINED
NETWORK_WEIGHTS = {"segmenter": 0.3, "backbone": 1.0}
CANDIDATE_RECALL = 0.95
MOST_ALARMS_PER_MM2 = 1.0
"""Slides differ in their false alarms. At this mean, nine in ten should stay under 2 per mm²."""

FEATURES_LIMIT = 0.7
"""Well above every validation field, since an unfamiliar image gets no score."""


def change(bundle: Bundle, values: dict) -> Bundle:
    manifest = merge_settings(bundle.manifest.model_dump(mode="json"), values)
    return Bundle.from_values(manifest, bundle.contents)


def choose_candidate_logit(bundle: Bundle, fields: Sequence[Sample]) -> float:
    """Returns the highest threshold whose candidates hold `CANDIDATE_RECALL` of the mitoses."""
    scanner = Pipeline(change(bundle, {"inference.candidate_logit": -9})).extractor.scanner
    found = ((field, scanner.scan(Raster.of(field.read())).cells) for field in fields)
    ranking = Ranking([match_outcome(f, c.points_um, c.logits["segmenter"]) for f, c in found])
    enough = ranking.thresholds[ranking.tp >= CANDIDATE_RECALL * ranking.positives]
    return math.floor(10 * enough[0]) / 10


def calibrate(bundle: Bundle, fields: Sequence[Sample]) -> dict:
    """Returns the probabilities' slope and intercept, and the thresholds."""
    pipeline = Pipeline(bundle)
    scanner, embed = pipeline.extractor.scanner, pipeline.extractor.embed
    found = [scanner.scan(Raster.of(field.read()), embed).cells for field in fields]
    pairs = zip(fields, found, strict=True)
    labels = np.concatenate([label_candidates(field, cells.points_um) for field, cells in pairs])
    cells = Cells.join(found)

    def fit(scores: np.ndarray) -> tuple[float, float, float]:
        slope, intercept = fit_calibration(scores, labels)
        probabilities = sigmoid(slope * scores + intercept)
        return slope, intercept, choose_threshold(probabilities, count_positives(fields), "f1")

    slope, intercept, threshold = fit(pipeline.compute_log_odds(cells))
    own_slope, own_intercept, own_threshold = fit(cells.logits["segmenter"])
    return {
        "ensemble": {"slope": slope, "intercept": intercept},
        "threshold": threshold,
        "segmenter_threshold": (logit(own_threshold) - own_intercept) / own_slope,
    }


def scan_held_out_tissue(bundle: Bundle, run: Run) -> tuple[np.ndarray, float]:
    """Returns the probabilities of its cells, the highest first, and its area in mm²."""
    record = run.record()
    tissue = [sample for sample in record.training.tissue if sample in record.validation]
    found = list(predict(Pipeline(bundle), tissue))
    probabilities = np.concatenate([own.cells.probabilities for own in found])
    return np.sort(probabilities)[::-1], sum(own.condition.tissue_mm2 for own in found)


def bound_false_alarms(bundle: Bundle, fields: Sequence[Sample], run: Run) -> dict:
    """Returns the threshold, raised until plain tissue is quiet enough, and its error rates.

    Each detection in the run's held-out tissue is taken for a false alarm, as most are.
    """
    ranked, area_mm2 = scan_held_out_tissue(bundle, run)
    allowed = int(MOST_ALARMS_PER_MM2 * area_mm2)
    threshold = max(bundle.manifest.threshold, float(ranked[allowed - 1 : allowed + 1].mean()))
    rates = ErrorRates(false_per_mm2=(np.sum(ranked >= threshold) + 1) / area_mm2)
    outcomes = assess(predict(Pipeline(bundle), fields), bundle.manifest).outcomes
    errors = measure_errors(rates, outcomes, threshold)
    return {"threshold": threshold, "errors": errors.model_dump()}


def list_public_cases(manifest: Manifest) -> list[str]:
    """Returns the cases under the names that users may have them by. Others could only clash."""
    cases = [case for case in manifest.origin.cases if re.match("MIDOG21-|TCGA-|atlas-", case)]
    return cases + [case.replace("MIDOG21", "midogpp") for case in cases if "MIDOG21" in case]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("fields", type=Path)
    parser.add_argument("--out", type=Path, default=SHIPPED)
    args = parser.parse_args()
    bundle = open_bundle(args.run).in_memory()
    fields = read_folders(args.fields, None).samples
    plain = {
        "positive": ["mitosis"],
        "inference.candidate_logit": choose_candidate_logit(bundle, fields),
        "ensemble": {"network_weights": NETWORK_WEIGHTS, "intercept": 0},
        "inference.quality": QualityLimits().model_dump(),
        "familiarity.features": FEATURES_LIMIT,
        "origin.cases": list_public_cases(bundle.manifest),
    }
    bundle = change(bundle, plain)
    bundle = change(bundle, calibrate(bundle, fields))
    bundle = change(bundle, bound_false_alarms(bundle, fields, Run(args.run)))
    print(write_bundle(args.out, bundle.manifest, bundle.contents).manifest.model_id)


if __name__ == "__main__":
    main()
