"""The recipe by which each network is trained."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mitoray.data.samples import Field, Patch, Sample, count_positives
from mitoray.io.labels import normalise_label
from mitoray.networks.config import Steps
from mitoray.training.crops import Mixing, Sampling
from mitoray.training.mining import Mining
from mitoray.training.plan import Plan

# The relative weight of each source of crop centres: for the segmenter, for a backbone with a logit
# of its own, and for the papers' fine-tuning.
SOURCES = {
    "mitoses": (0.40, 0.25, 0.50),
    "false alarms": (0.38, 0.40, 0.42),
    "look-alikes": (0.10, 0.05, 0.07),
    "dark nuclei": (0.16, 0.03, 0.01),
    "anywhere": (0.06, 0.01, 0.00),
    "positive patches": (0.30, 0.25, 0.50),
    "negative patches": (0.10, 0.10, 0.50),
    "neighbours": (0.15, 0.17, 0.00),
    "tissue": (0.25, 0.25, 0.00),
    "likely mitoses": (0.00, 0.02, 0.00),
}
SEGMENTER_WEIGHTS, BACKBONE_WEIGHTS, PAPERS_WEIGHTS = (
    {source: weights[column] for source, weights in SOURCES.items()} for column in range(3)
)

BACKBONE_MIXING = Mixing(
    softened_mitoses=0.6, softened_fine=0.3, softened_coarse=0.15, most_blur_um=0.6
)
BACKBONE_MINES_AT = (0, 0.2, 0.5)


@dataclass(frozen=True)
class Recipe:
    """How a torch network, whose outputs are logits, is trained on crops."""

    network: Any
    sampling: Sampling
    steps: int
    batch_size: int
    learning_rate: float
    optimiser: str
    mining: Mining
    starts_trained: bool = False


def make_segmenter_recipe(network: Any, plan: Plan) -> Recipe:
    settings, mixing = plan.config.segmenter, _choose_mixing(plan, Mixing())
    is_adapted = "segmenter" in plan.inherited
    steps = choose_steps(settings.steps, plan.training.samples, is_adapted)
    sampling = Sampling(
        SEGMENTER_WEIGHTS,
        settings.patch_size,
        shift_um=0.3 * math.prod(settings.patch_size),
        # Other labs' mitoses are missed more for being small than for their colour.
        most_shrunk=1.3 if mixing else 1.5,
        most_enlarged=1.4 if mixing else 1.2,
        stain_jitter=settings.stain_jitter,
        mixing=mixing,
    )
    rounds = sorted({round(share * steps) for share in (*settings.mine_at, *[0] * is_adapted)})
    # A segmenter must let doubtful cells through, so it dwells less on the hardest.
    mining = Mining(rounds, focus=0.3, suspect_share=0.5)
    rate = settings.learning_rate
    return Recipe(
        network, sampling, steps, settings.crops_per_step, rate, "adamw", mining, is_adapted
    )


def make_backbone_recipe(backbone: Any, plan: Plan) -> Recipe:
    """Teaches a backbone to judge the segmenter's candidates, and the classes of every head."""
    from mitoray.networks.backbone import BackboneClassifier

    finetune, mixing = plan.config.finetune, _choose_mixing(plan, BACKBONE_MIXING)
    heads = [list(map(normalise_label, head.classes)) for head in plan.config.heads.values()]
    is_adapted = "backbone" in plan.inherited
    steps = choose_steps(finetune.steps, plan.training.samples, is_adapted)
    sampling = Sampling(
        BACKBONE_WEIGHTS,
        backbone.config.patch_size,
        shift_um=1.5,  # candidates lie a little off their marks
        most_shrunk=1.25,
        most_enlarged=1.35 if mixing else 1.2,
        stain_jitter=finetune.stain_jitter,
        dense=False,
        heads=heads,
        mixing=mixing,
    )
    rounds = sorted({round(share * steps) for share in BACKBONE_MINES_AT})
    return Recipe(
        network=BackboneClassifier(backbone, finetune.dropout, sum(map(len, heads))),
        sampling=sampling,
        steps=steps,
        batch_size=finetune.batch_size,
        learning_rate=finetune.learning_rate,
        optimiser=finetune.optimiser,
        mining=Mining(rounds if plan.training.trains_detector else (), 10, least_logit=-9.0),
        starts_trained=is_adapted,
    )


def make_papers_recipe(backbone: Any, plan: Plan) -> Recipe:
    """Fine-tunes on both classes equally. An epoch is as many crops as there are candidates."""
    from mitoray.networks.backbone import BackboneClassifier

    finetune, per_mitosis = plan.config.finetune, plan.config.segmenter.candidates_per_mitosis
    seen = [sample for sample in plan.examples if sample not in plan.validation]
    fields = [sample for sample in seen if isinstance(sample, Field)]
    examples = per_mitosis * count_positives(fields) + sum(isinstance(s, Patch) for s in seen)
    sampling = Sampling(
        PAPERS_WEIGHTS,
        backbone.config.patch_size,
        shift_um=1.5 if fields else 1.0,
        most_shrunk=1.2,
        stain_jitter=finetune.stain_jitter,
        dense=False,
    )
    return Recipe(
        network=BackboneClassifier(backbone, finetune.dropout),
        sampling=sampling,
        steps=finetune.epochs * math.ceil(examples / finetune.batch_size),
        batch_size=finetune.batch_size,
        learning_rate=finetune.learning_rate,
        optimiser=finetune.optimiser,
        mining=Mining((0,) if fields else (), per_mitosis, least_logit=-9.0),
    )


def choose_steps(steps: Steps, samples: Sequence[Sample], is_adapted: bool = False) -> int:
    """Returns the steps that were set, or else as many as the data calls for."""
    if steps != "auto":
        return steps
    area_mm2 = sum(sample.area_mm2 for sample in samples)
    return int(round(1750 * (not is_adapted) + 2 * count_positives(samples) + 5 * area_mm2, -2))


def _choose_mixing(plan: Plan, mixing: Mixing) -> Mixing | None:
    """Mixes the sources of a detector that has any but fields."""
    data = plan.training
    return mixing if data.tissue or (data.fields and data.patches) else None
