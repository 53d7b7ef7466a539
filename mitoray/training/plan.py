"""What a run will do, settled and checked before any training."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mitoray.data.discovery import check_shared_mpp, read_dataset
from mitoray.data.samples import Dataset, Sample
from mitoray.data.splits import Folds, _deal, _group, choose_spare_cases, split
from mitoray.data.synthetic import is_synthetic
from mitoray.errors import MitorayError, UsageError
from mitoray.evaluation.scores import check_comparable
from mitoray.storage import as_path, compute_key, digest_file, reach_path
from mitoray.training.config import FOR_FIELDS_WITH_PATCHES, FOR_PATCHES, Config, Values, resolve

CASES_TO_SPARE = 10


@dataclass(frozen=True)
class Plan:
    """Each key names one stage's result, and covers everything that the result depends on."""

    config: Config
    training: Dataset
    test: Dataset
    synthetic: bool
    segmenter_key: str | None
    backbone_key: str
    referee_key: str | None

    @cached_property
    def folds(self) -> Folds:
        return plan_folds(self.training, self.config)

    @cached_property
    def recipe(self) -> str:
        settings = self.config.model_dump(include={"seed", "classifier"})
        settings["search"] = self.config.search.identity
        samples = self.training.identity
        per_mitosis = self.config.segmenter.candidates_per_mitosis
        if self.referee_key:
            settings["referee"] = self.referee_key
        return compute_key(settings, samples, self.segmenter_key, self.backbone_key, per_mitosis)

    @cached_property
    def extra_patches(self) -> list[Sample]:
        """Those that come beside fields."""
        return [s for s in self.training.samples if s.is_patch] if self.training.fields else []

    @cached_property
    def examples(self) -> list[Sample]:
        """The images that the classifier learns from.

        Extra patches of one class serve the segmenter and the referee: the classifier would
        learn to recognise their scanner, not their class.
        """
        patches = [sample for sample in self.training.samples if sample.is_patch]
        both_classes = len({len(patch.mitoses_um) for patch in patches}) == 2
        return list(self.training.samples) if both_classes else self.training.fields

    @property
    def finetuning_samples(self) -> list[Sample]:
        return [sample for sample in self.examples if not self.folds.scores(sample)]

    def notes(self) -> list[str]:
        notes = []
        if not self.folds.groups:
            notes.append(
                "Fewer than two images hold what a fold needs, so nothing could be cross-validated:"
                " the classifier is untuned, and its threshold comes from its own training data."
            )
        elif self.folds.unit == "image":
            notes.append(
                "There are too few cases to cross-validate by case, so the search split the images."
                " Its score says nothing of other patients or stainings."
            )
        if not self.test.samples:
            notes.append(
                "There is no figure for this model's quality yet: every case was used in training."
                " Run 'mitoray evaluate' on other cases, or train with --test."
            )
        return notes


def make_plan(values: Values) -> Plan:
    config = resolve(values)
    check_shared_mpp(config.data + config.test, config.mpp)
    training = read_dataset(config.data, config.mpp)
    if any(sample.is_patch for sample in training.samples):
        config = resolve(values, FOR_FIELDS_WITH_PATCHES if training.fields else FOR_PATCHES)
    test = Dataset((), training.positive)
    if config.test:
        test = read_dataset(config.test, config.mpp)
        check_comparable(test, training.positive, detects=bool(training.fields))
        _check_apart(training, test)
    elif config.holdout and len({sample.case for sample in training.scored}) >= CASES_TO_SPARE:
        spared = choose_spare_cases(training.scored, config.holdout, config.seed)
        test = Dataset(tuple(s for s in training.scored if s.case in spared), training.positive)
        training = training.without(spared)
    _check_classes(training, config)
    return Plan(config, training, test, is_synthetic(config.data), *_network_keys(training, config))


def _network_keys(training: Dataset, config: Config) -> tuple[str | None, str, str | None]:
    segmenter_key = referee_key = None
    samples = [sample.key for sample in training.samples]
    if training.fields:
        settings = config.segmenter.model_dump(exclude={"weights", "candidates_per_mitosis"})
        start = _weights_key(config.segmenter.weights, "segmenter", config.seed)
        segmenter_key = compute_key(settings, start, samples, config.seed)
        if config.referee.steps:
            start = _weights_key(config.referee.weights, "referee", config.seed)
            referee_key = compute_key(
                config.referee.model_dump(exclude={"weights"}), start, segmenter_key
            )
    parts: list[object] = [
        config.backbone.model_dump(exclude={"weights"}),
        _weights_key(config.backbone.weights, "backbone", config.seed),
    ]
    if config.backbone.name.startswith("local-dir:"):
        folder = Path(config.backbone.name.removeprefix("local-dir:"))
        parts.append([digest_file(path) for path in sorted(folder.glob("*")) if path.is_file()])
    if config.finetune.epochs:
        cases = [sample.case for sample in training.samples]
        parts += [config.finetune.model_dump(), samples, cases, config.seed, segmenter_key]
        parts.append(config.segmenter.candidates_per_mitosis)
    return segmenter_key, compute_key(*parts), referee_key


def _weights_key(weights: str, section: str, seed: int) -> object:
    if weights in ("pretrained", "random"):
        return weights, seed if weights == "random" else None
    if not reach_path(weights).is_file():
        raise UsageError(
            f"{weights}: no such file. Set {section}.weights to a checkpoint, or to 'pretrained'."
        )
    return digest_file(as_path(weights))


def _check_classes(training: Dataset, config: Config) -> None:
    place = ", ".join(str(folder.path) for folder in config.data)
    if not any(len(sample.mitoses_um) for sample in training.scored):
        raise MitorayError(
            f"{place}: holds no mitoses at all (no mark labelled {' or '.join(training.positive)})."
            " Annotate some, or list their label as positive in dataset.yaml."
        )
    if not training.fields and training.mitoses == len(training.samples):
        raise MitorayError(
            f"{place}: holds positive patches only. Add a folder of negative ones, such as"
            " 'nonmitosis', or give annotated fields as well."
        )


def _check_apart(training: Dataset, test: Dataset) -> None:
    images, cases = {sample.digest for sample in training.samples}, set(training.cases)
    for sample in test.samples:
        if sample.digest in images or sample.case in cases:
            shared = "it" if sample.digest in images else f"its case, {sample.case},"
            raise UsageError(
                f"{sample.path}: is test data, but {shared} is in the training data too."
                " Keep each case on one side; if two patients share a name, rename one."
            )


def plan_folds(data: Dataset, config: Config) -> Folds:
    """With fine-tuning, the folds cover only a share of the data, which it then never sees."""
    samples, count, seed = data.scored, config.search.folds, config.seed
    if not config.finetune.epochs:
        return split(samples, count, seed)
    shares = split(samples, round(1 / config.finetune.scoring_share), seed)
    last = shares.groups[-1:]
    spared = [sample for sample in samples if last and _group(sample, shares.unit) in last[0]]
    return Folds(shares.unit, _deal(spared, shares.unit, count, seed) or last)
