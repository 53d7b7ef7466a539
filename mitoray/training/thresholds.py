"""The stage that completes a detector trained without annotated fields."""

import numpy as np

from mitoray.data.samples import Sample, View, count_positives
from mitoray.inference.bundle import InferenceSettings
from mitoray.inference.candidates import Cells
from mitoray.inference.familiarity import Reference, fit_reference
from mitoray.training.base import hand_back, open_rival
from mitoray.training.features import NETWORK_STAGES, Extracted, FeatureCache
from mitoray.training.stages import Context, Output, Stage

CANDIDATE_RECALL, RECALL = 0.99, 0.85
"""The shares of the held-out mitoses, restained too, that become candidates and are called."""

MOST_PATCHES, MOST_TISSUE_MM2 = 500, 10.0


class ThresholdStage(Stage):
    """Lets the backbone's own logit decide, at thresholds set by recall.

    Patches and unlabelled tissue say nothing of precision. A classifier fitted to them would learn
    to tell their scanners apart.
    """

    name = "thresholds"
    inputs = NETWORK_STAGES

    @property
    def is_wanted(self) -> bool:
        return self.plan.training.trains_detector and not self.plan.training.fields

    def describe(self) -> object:
        samples = self.plan.training.samples
        return [
            (sample.key, sample in self.plan.validation) for sample in samples
        ], self.config.seed

    def run(self, inputs: Output, context: Context) -> Output:
        if (rival := open_rival(inputs)) and len(inputs.details["inherited"]) == 2:
            return hand_back(rival, "No network gained from this data, so the base model stands.")
        data, seed = self.plan.training, self.config.seed
        patches = self._choose([patch for patch in data.patches if count_positives([patch])])
        views = [View(patch, copy, seed) for patch in patches[:MOST_PATCHES] for copy in range(3)]
        mitoses = FeatureCache(context, inputs).extract(views, "Scoring mitoses", lambda own: own)
        logits = Cells.join([own.cells for own in mitoses]).logits
        lowest = InferenceSettings().candidate_logit
        candidate_logit = max(lowest, float(np.quantile(logits["segmenter"], 1 - CANDIDATE_RECALL)))
        output = Output(manifest={"inference": {"candidate_logit": candidate_logit}})

        tissue = self._choose(list(data.tissue))
        count = np.searchsorted(np.cumsum([own.area_mm2 for own in tissue]), MOST_TISSUE_MM2) + 1
        cache = FeatureCache(context, Output.merge([inputs, output]))
        others = cache.extract(list(map(View, tissue[:count])), "Measuring tissue", lambda own: own)
        groups = [found for found in (mitoses[::3], others) if sum(len(own.cells) for own in found)]
        output.manifest |= {
            "ensemble": {
                "members": [],
                "network_weights": {"backbone": 1.0},
                "intercept": -float(np.quantile(logits["backbone"], 1 - RECALL)),
            },
            "threshold": 0.5,
            "references": [_summarise(found).model_dump() for found in groups],
        }
        return output

    def _choose(self, samples: list[Sample]) -> list[Sample]:
        """Returns those that no network has seen, or else all, in a random order."""
        unseen = [sample for sample in samples if sample in self.plan.validation] or samples
        return [unseen[i] for i in np.random.default_rng(self.config.seed).permutation(len(unseen))]


def _summarise(found: list[Extracted]) -> Reference:
    features = Cells.join([own.cells for own in found]).features
    return fit_reference([own.stain for own in found], features)
