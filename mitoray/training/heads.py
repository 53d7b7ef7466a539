"""The stage of a further head: any labelling of the marked cells, learnt from their features."""

from dataclasses import replace
from functools import partial

import numpy as np

from mitoray.data.samples import Sample, View
from mitoray.data.splits import Folds, deal_folds
from mitoray.errors import UsageError
from mitoray.inference.bundle import NEVER_REJECTED, Ensemble, Head
from mitoray.inference.pipeline import combine_classes
from mitoray.io.labels import normalise_label
from mitoray.numerics import logit
from mitoray.training.config import PLAIN_ROWS
from mitoray.training.ensembles import LINEAR, Blend, ScoredMember, fit_calibration
from mitoray.training.features import FeatureCache, build_table, halve_precision
from mitoray.training.plan import Plan
from mitoray.training.stages import Context, Output, Stage
from mitoray.training.trials import Objective


class HeadStage(Stage):
    """Fits each class against the rest, to the cells whose label is one of the head's classes.

    The probabilities are those that would hold if the classes were equally common.
    """

    inputs = ("base", "backbone")

    def __init__(self, plan: Plan, head: str) -> None:
        super().__init__(plan)
        self.name = f"head-{head}"
        self.head = head
        self.settings = settings = plan.config.heads[head]
        kind = settings.classifier
        self.parameters = LINEAR
        if kind != "linear":
            self.parameters = plan.config.classifier.untuned(kind) | PLAIN_ROWS
        numbers = {normalise_label(name): number for number, name in enumerate(settings.classes)}
        self.samples: list[Sample] = []
        self.points_um: list[np.ndarray] = []
        self.classes: list[np.ndarray] = []
        for sample in plan.training.samples:
            own = np.array([numbers.get(normalise_label(cell.label), -1) for cell in sample.cells])
            if (own >= 0).any():
                self.samples.append(sample)
                self.points_um.append(sample.points_um[own >= 0])
                self.classes.append(own[own >= 0])

    def describe(self) -> object:
        data = [(s.key, s.case, [cell.label for cell in s.cells]) for s in self.samples]
        points = [own.tolist() for own in self.points_um]
        settings = self.settings.model_dump(), self.parameters, self.config.search.folds
        return settings, data, points, self.config.seed

    def prepare(self) -> None:
        present = {number for own in self.classes for number in own.tolist()}
        for number, name in enumerate(self.settings.classes):
            if number not in present:
                raise UsageError(
                    f"heads.{self.head}: no cell of the training data is labelled '{name}'."
                    " Label some, or remove that class."
                )

    def run(self, inputs: Output, context: Context) -> Output:
        backbone = inputs.manifest["networks"]["backbone"]
        own = {"networks": {"backbone": backbone}, "inference": {"rejected_logit": NEVER_REJECTED}}
        cache = FeatureCache(context, Output(manifest=own, files=inputs.files))
        workers = context.workers
        kind = self.settings.classifier
        views = list(map(View, self.samples))
        found = cache.extract(views, f"Features for {self.head}", halve_precision, self.points_um)
        classes = np.concatenate(self.classes)
        names = self.settings.classes
        folds = self._split(self.config.finetune.steps != 0 and not inputs.is_inherited("backbone"))
        ensembles, outputs, log_odds = [], [], []
        table = build_table(cache, found, classes == 0, folds, self.config.seed)
        scored = np.concatenate([fold.predicted for fold in table.folds])
        for number in range(len(names)) if len(names) > 2 else [1]:
            table = replace(table, labels=classes == number)
            trial = partial(Objective(table, workers.device).run_trial, kind, self.parameters)
            logits = workers.call(f"Scoring {names[number]}", trial).logits
            slope, intercept = fit_calibration(logits[scored], table.labels[scored])
            intercept -= float(logit(np.clip(table.labels[scored].mean(), 1e-3, 1 - 1e-3)))
            blend = Blend(table, [ScoredMember(kind, self.parameters, logits)])
            members, output = blend.fit(workers)
            ensembles.append(Ensemble(members=members, slope=slope, intercept=intercept))
            outputs.append(Output(files=output.files))
            log_odds.append(slope * logits + intercept)
        is_right = combine_classes(log_odds).argmax(axis=1) == classes
        recalls = np.bincount(classes[scored], is_right[scored]) / np.bincount(classes[scored])
        accuracy = float(recalls.mean()) if folds.groups else None
        head = Head(
            classes=names, ensembles=ensembles, balanced_accuracy=accuracy, backbone=backbone
        )
        return Output.merge([*outputs, Output(manifest={"heads": {self.head: head.model_dump()}})])

    def _split(self, has_learnt_classes: bool) -> Folds:
        """Deals the cases by their rarest class. There are no folds if a class would be lost.

        If the backbone `has_learnt_classes`, the one fold is the cases that it has not seen.
        """
        class_count = len(self.settings.classes)
        counts = np.array([np.bincount(own, minlength=class_count) for own in self.classes])
        cases = [sample.case for sample in self.samples]
        rarest = counts[:, counts.sum(axis=0).argmin()].tolist()
        groups = deal_folds(cases, rarest, self.config.search.folds, self.config.seed)
        if has_learnt_classes and self.plan.validation.unit == "case":
            held_out = [case for group in self.plan.validation.groups for case in group]
            if counts[np.isin(cases, held_out)].sum(axis=0).all():
                groups = [held_out]
        is_whole = all(counts[~np.isin(cases, group)].sum(axis=0).all() for group in groups)
        return Folds("case", groups if is_whole else ())
