"""What a run will do, settled and checked before any training."""

import dataclasses
from collections.abc import Sequence

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from mitoray.data.discovery import check_shared_mpp, read_dataset
from mitoray.data.samples import Dataset, Sample, View, count_positives
from mitoray.data.splits import Folds, set_aside, split
from mitoray.errors import MitorayError, UsageError
from mitoray.evaluation.scores import check_comparable
from mitoray.storage import reach_path
from mitoray.training.config import (
    NO_SEARCH,
    Config,
    SearchSettings,
    Values,
    merge_settings,
    resolve,
)
from mitoray.training.defaults import check_steps, resolve_for

NOT_GIVEN = ("data", "test", "search", "resources")
CASES_TO_SPARE = 10
FEWEST_TO_ADAPT = 30
"""Fewer held-out positives could not show a gain, so `steps: auto` then leaves a network alone."""

NO_FIGURE = (
    "There is no figure for this model's quality yet: every case was used in training."
    " Run 'mitoray evaluate' on other cases, or train with --test."
)


class Plan(BaseModel):
    """A configuration with its data, and how that is split.

    No stage sees `test`. Within `training`, no network sees `validation`, so their scores there are
    as on new images. `folds` score the trials. The `inherited` networks come from the base model.
    `given` holds the user's own settings, from which `config` was completed.
    """

    config: Config
    training: Dataset
    test: Dataset
    given: Values = {}
    base_id: str | None = None
    inherited: tuple[str, ...] = ()
    validation: Folds = Folds("case")
    folds: Folds = Folds("case")

    @property
    def examples(self) -> Sequence[Sample]:
        """The images that the classifier learns from.

        Tissue, and extra patches of one class, serve only the networks: a classifier would learn to
        recognise their scanner, not their class.
        """
        data = self.training
        has_both = len({len(patch.positives_um) for patch in data.patches}) == 2
        return [s for s in data.samples if s.kind == "field" or (s.kind == "patch" and has_both)]

    def is_searched_by(self, search: SearchSettings) -> bool:
        """Tells whether a search runs trials: it has a searcher, and folds to score them on."""
        return search.name != NO_SEARCH and bool(self.folds.groups)

    def is_frozen(self, network: str) -> bool:
        """Tells whether a network is inherited, and no attempt will be made to adapt it."""
        steps = (self.config.segmenter if network == "segmenter" else self.config.finetune).steps
        held_out = [sample for sample in self.training.scored if sample in self.validation]
        fewest = FEWEST_TO_ADAPT if steps == "auto" else 1
        return network in self.inherited and not (steps and count_positives(held_out) >= fewest)

    def list_views(self) -> list[View]:
        """Returns the examples, each with its restained copies."""
        copies = range(1 + self.config.classifier.copies)
        return [View(sample, copy, self.config.seed) for sample in self.examples for copy in copies]

    def list_notes(self) -> list[str]:
        """Returns what a user should know of the worth of this run's figures."""
        notes = []
        if not self.training.has_truth:
            notes.append(
                "Without annotated fields, the threshold is set by recall alone, and probabilities"
                " only rank the cells. Annotate a few fields, and run 'mitoray calibrate'."
            )
        elif not self.folds.groups:
            notes.append(
                "Fewer than two images hold what a fold needs, so nothing could be cross-validated:"
                " the classifier is untuned, and its threshold comes from its own training data."
            )
        elif self.folds.unit == "image":
            notes.append(
                "There are too few cases to cross-validate by case, so the search split the images."
                " Its score says nothing of other patients or stainings."
            )
        is_trained = self.training.fields and "segmenter" not in self.inherited
        if self.folds.groups and is_trained and not self.validation.groups:
            notes.append(
                "The segmenter trained on the images that set the threshold, which may therefore be"
                " too high for new ones. Run 'mitoray calibrate' on other cases."
            )
        unused = len(self.training.samples) - len(self.examples)
        if unused and all(map(self.is_frozen, ("segmenter", "backbone"))):
            notes.append(
                f"{unused} patches or images of tissue went unused: they serve only the networks,"
                " and no network was adapted. To try that, set finetune.steps to a number."
            )
        if not self.test.samples:
            notes.append(NO_FIGURE)
        return notes


def read_training(config: Config) -> Dataset:
    check_shared_mpp(config.data + config.test, config.mpp)
    return read_dataset(config.data, config.mpp, for_training=True)


def make_plan(values: Values) -> Plan:
    """Reads and checks the data that a configuration names. The plan's paths are absolute."""
    config = resolve(values)
    training = read_training(config)
    test = training.with_samples(())
    if config.test:
        test = read_dataset(config.test, config.mpp)
        check_comparable(test, training.positive, detects=training.trains_detector)
        check_apart(training, test)
    elif training.has_truth and len({s.case for s in training.scored}) >= CASES_TO_SPARE:
        spared = set_aside(training.scored, config.holdout, config.seed, "case")
        test = training.with_samples([s for s in training.scored if s in spared])
        training = training.with_samples([s for s in training.samples if s not in spared])
    return plan_for(values, training, test)


def vary_plan(plan: Plan, config: Config, settings: Values) -> Plan:
    """Returns the plan that `settings` would have given, with the search of `config`."""
    given = plan.given or plan.config.model_dump(exclude=set(NOT_GIVEN))
    if config.classifier.name != plan.config.classifier.name:
        given = merge_settings(given, {"classifier.name": config.classifier.name})
    values = merge_settings(given, settings) | config.model_dump(include=set(NOT_GIVEN))
    return plan_for(values, plan.training, plan.test)


def plan_for(values: Values, training: Dataset, test: Dataset) -> Plan:
    """Completes and checks the settings for data that is read and divided."""
    config, base_id, inherited = resolve_for(training, values)
    check_steps(config, inherited)
    config.search.choose_metric(bool(training.fields))
    _check_classes(training, config)
    validation, folds = plan_splits(training, config, inherited)
    absolute = {
        key: tuple(folder.model_copy(update={"path": folder.path.absolute()}) for folder in folders)
        for key, folders in (("data", config.data), ("test", config.test))
    }
    is_path = inherited and reach_path(config.base).exists()
    base = str(reach_path(config.base).absolute()) if is_path else config.base
    given = {key: own for key, own in values.items() if key not in NOT_GIVEN}
    given |= {"preset": config.preset} | ({"from": base} if "from" in given else {})
    return Plan(
        given=to_jsonable_python(given, fallback=str),
        config=config.model_copy(update={"base": base, **absolute}),
        training=_make_absolute(training),
        test=_make_absolute(test),
        base_id=base_id,
        inherited=inherited,
        validation=validation,
        folds=folds,
    )


def plan_splits(
    data: Dataset, config: Config, inherited: Sequence[str] = ()
) -> tuple[Folds, Folds]:
    """Returns the validation cases and the search's folds.

    A fine-tuned backbone remembers its training images, so the folds then lie within validation.
    Whether an inherited one will be fine-tuned is not known yet.
    """
    samples, count, seed = data.scored, config.search.folds, config.seed
    if not data.has_truth:
        return set_aside(samples, config.segmenter.validation_share, seed), Folds("case")
    if (config.finetune.epochs or config.finetune.steps) and "backbone" not in inherited:
        validation = set_aside(samples, config.finetune.scoring_share, seed)
        folds = split([s for s in samples if s in validation], count, seed, validation.unit)
        return validation, folds if folds.groups else validation
    folds = split(samples, count, seed)
    share = config.segmenter.validation_share if data.fields or inherited else 0
    return set_aside(samples, share, seed, folds.unit), folds


def _make_absolute(data: Dataset) -> Dataset:
    return data.with_samples([dataclasses.replace(s, path=s.path.absolute()) for s in data.samples])


def _check_classes(training: Dataset, config: Config) -> None:
    place = ", ".join(str(folder.path) for folder in config.data)
    positives = count_positives(training.scored)
    if not positives:
        raise MitorayError(
            f"{place}: holds no mitoses at all (no mark labelled {' or '.join(training.positive)})."
            " Annotate some, or list their label as positive in dataset.yaml."
        )
    if not training.fields and positives == len(training.samples):
        raise MitorayError(
            f"{place}: holds positive patches only. Add a folder of negative ones, such as"
            " 'nonmitosis', or annotated fields, or a folder of plain tissue."
        )
    if not training.has_truth and not config.finetune.steps:
        raise UsageError(
            f"{place}: has no annotated fields, so the backbone must learn to decide. Set"
            " finetune.steps to 'auto' and finetune.epochs to 0, as the default preset does."
        )


def check_apart(training: Dataset, test: Dataset) -> None:
    """Refuses test data that shares an image or a case with the training data."""
    images = {sample.digest for sample in training.samples}
    cases = set(training.cases)
    for sample in test.samples:
        if sample.digest in images or sample.case in cases:
            shared = "it" if sample.digest in images else f"its case, {sample.case},"
            raise UsageError(
                f"{sample.path}: is test data, but {shared} is in the training data too."
                " Keep each case on one side; if two patients share a name, rename one."
            )
