"""From trials to a model."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import distributions
from pathlib import Path
from typing import cast

import numpy as np
from pydantic import TypeAdapter
from sklearn.linear_model import LogisticRegression

from mitoray import __version__
from mitoray.classifiers.kinds import SUFFIXES, ClassifierSettings, Kind, MemberKind, Parameters
from mitoray.cluster.workers import Workers
from mitoray.data.samples import View
from mitoray.errors import MitorayError
from mitoray.evaluation.metrics import THRESHOLDS
from mitoray.inference.bundle import (
    BackbonePart,
    Bundle,
    Decision,
    Manifest,
    Member,
    Origin,
    RefereePart,
    SegmenterPart,
    file_name,
    write_bundle,
)
from mitoray.inference.extractor import REJECTED_LOGIT
from mitoray.inference.familiarity import Home
from mitoray.inference.pipeline import fused, probability
from mitoray.numerics import sigmoid
from mitoray.progress import Curve, CurveRecorder, log
from mitoray.search.trials import UNTUNED, Trial
from mitoray.storage import write_atomically
from mitoray.training.config import SearchSettings
from mitoray.training.features import Extractor, Study, build_study
from mitoray.training.run import Run
from mitoray.training.trials import PLAIN_ROWS, Journal, Objective, trial_space, untuned

MEMORISED_LOGIT = 2.0
"""How much higher a segmenter scores the mitoses that it trained on than unseen ones.

Its scores for other cells do not move. Unless this is taken off, any search trusts it too far.
"""

REFEREE_WEIGHT = 2.0
"""It is not searched, nor seen by the search: the referee has trained on every row."""

LEAST_GAIN = 0.002
"""A few folds can agree on a smaller gain by chance."""

FLOOR_SHARE = 0.1
TRIALS_PER_AVERAGED = 4
LINEAR: Parameters = {"penalty": 300.0, **PLAIN_ROWS}
LINEAR_SHARES = (0.0, 0.25, 0.5, 0.75)
WEIGHT_FACTORS = (1.0, 0.7, 0.5, 0.35, 1.4)


@dataclass(frozen=True)
class Part:
    """A member-to-be, with its logits for rows that it did not fit."""

    kind: MemberKind
    parameters: Parameters
    logits: np.ndarray
    share: float = 1.0


@dataclass(frozen=True)
class Choice:
    study: Study
    parts: Sequence[Part]
    segmenter_weight: float

    @cached_property
    def fold_scores(self) -> np.ndarray:
        """As they would be with a segmenter that had not seen the folds."""
        scores = self._fused(self.study.prior - MEMORISED_LOGIT * self.study.labels, None)
        return np.array([self.study.fold_score(scores, fold) for fold in self.study.folds])

    @property
    def score(self) -> float:
        return float(self.fold_scores.mean())

    def beats(self, other: "Choice") -> bool:
        return is_clear_gain(self.fold_scores - other.fold_scores)

    def decision(self) -> Decision:
        study, scores = self.study, self._fused(self.study.prior, self.study.verdicts)
        rows = np.concatenate([fold.predicted for fold in study.folds])
        slope, intercept = _platt(scores[rows], study.labels[rows])
        measure = "balanced_accuracy" if study.patches_only else "f1"
        cut = study.ranking(scores, study.folds).plateau_middle(measure)
        threshold = float(np.clip(sigmoid(slope * cut + intercept), *THRESHOLDS))
        return Decision(slope=slope, intercept=intercept, threshold=threshold)

    def floor_logit(self) -> float:
        """Below this logit of the segmenter's, a candidate rarely reaches the threshold."""
        study, decision = self.study, self.decision()
        rows = np.concatenate([fold.predicted for fold in study.folds])
        chances = probability(self._fused(study.prior, study.verdicts), decision)
        called = rows[chances[rows] >= decision.threshold]
        unseen = (study.prior - MEMORISED_LOGIT * study.labels)[called]
        return float(np.quantile(unseen, FLOOR_SHARE)) if len(called) else -np.inf

    def _fused(self, prior: np.ndarray, verdicts: np.ndarray | None) -> np.ndarray:
        logits, shares = zip(*((part.logits, part.share) for part in self.parts), strict=True)
        return fused(logits, shares, prior, self.segmenter_weight, verdicts, REFEREE_WEIGHT)


def is_clear_gain(gains: np.ndarray) -> bool:
    """Whether the folds' mean gain exceeds its standard error, and is worth a new model."""
    error = gains.std(ddof=1) / len(gains) ** 0.5 if len(gains) > 1 else 0
    return bool(gains.mean() > max(error, LEAST_GAIN))


def best_few(trials: Sequence[Trial], most: int) -> list[Trial]:
    """The single best trial owes its place partly to luck, so the best quarter is averaged."""
    scored = sorted((t for t in trials if t.score is not None), key=lambda t: -(t.score or 0))
    return scored[: min(most, max(1, len(trials) // TRIALS_PER_AVERAGED))]


def blend(
    study: Study, groups: Sequence[Sequence[Part]], linear: np.ndarray | None, free_weight: bool
) -> Choice:
    """The best share for the linear model and weight for the segmenter. Groups count equally."""

    def choice(linear_share: float, factor: float) -> Choice:
        parts = [
            Part(p.kind, p.parameters, p.logits, (1 - linear_share) / len(groups) / len(group))
            for group in groups
            for p in group
        ]
        if linear is not None and linear_share:
            parts.append(Part("linear", LINEAR, linear, linear_share))
        return Choice(study, parts, factor * study.segmenter_weight)

    shares = LINEAR_SHARES[: 1 if linear is None else None]
    factors = WEIGHT_FACTORS[: None if free_weight and study.segmenter_weight else 1]
    return max(itertools.starmap(choice, itertools.product(shares, factors)), key=lambda c: c.score)


def _platt(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """A logistic fit, kept rising so that it never reorders the scores."""
    if labels.all() or not labels.any():
        return 1.0, 0.0
    fit = LogisticRegression().fit(scores[:, None], labels)
    return max(float(fit.coef_[0, 0]), 0.01), float(fit.intercept_[0])


IN_FLIGHT_SHARE = 0.25
"""A swarm learns from finished trials, so no more than this share of them run at once."""


def read_study(extractor: Extractor) -> Study:
    plan, config = extractor.plan, extractor.plan.config
    copies = range(1 + config.classifier.copies)
    views = [View(sample, copy, config.seed) for sample in plan.examples for copy in copies]
    stages = extractor.segmenter, extractor.referee, extractor.backbone
    networks = [stored.identity for stored in stages if stored]
    sources = networks, extractor.cut
    return build_study(extractor.features(views), plan, sources, extractor.backbone.notes)


def search_on_ray(
    workers: Workers,
    study: Study,
    journal: Journal,
    kind: Kind,
    first: Parameters,
    search: SearchSettings,
    count: int,
) -> None:
    placement = workers.place(count, max(2, int(IN_FLIGHT_SHARE * count)))
    from mitoray.training.tuner import Ledger, run_trials

    space = trial_space(kind, study.layout, search.fixed)
    ledger = Ledger(journal, kind, first, space, search, study.seed)
    run_trials(Objective(study, workers.device), ledger, count, placement)


class Session:
    def __init__(self, run: Run, extractor: Extractor) -> None:
        self.workers, self.study = extractor.workers, read_study(extractor)
        self.journal = Journal(run.stage("search", self.study.key))

    def search(
        self, classifier: ClassifierSettings, search: SearchSettings, targets: Mapping[Kind, int]
    ) -> None:
        """Brings each classifier to the untuned trial plus its target of this searcher's."""
        before = len(self.journal.trials)
        for kind, target in targets.items():
            first = untuned(classifier, kind)
            lacks_first = self.journal.find(kind, first) is None
            missing = target - len(self.journal.finished(kind, search.label))
            if missing > 0 and trial_space(kind, self.study.layout, search.fixed):
                count = missing + lacks_first
                search_on_ray(self.workers, self.study, self.journal, kind, first, search, count)
            elif lacks_first:
                trial = partial(Objective(self.study, self.workers.device).trial, kind, first)
                self.journal.add(kind, UNTUNED, first, self.workers.call(f"Scoring {kind}", trial))
        if errors := [trial.error for trial in self.journal.trials[before:] if trial.error]:
            log.warning(f"{len(errors)} trials failed, the last with: {errors[-1]}")

    def choose(self, classifier: ClassifierSettings, search: SearchSettings, own: bool) -> Choice:
        """From all the trials, or from those that `search` alone calls for."""
        firsts, groups, searched = [], [], False
        for kind in classifier.kinds:
            first = self.journal.find(kind, untuned(classifier, kind))
            if first is None:
                raise MitorayError(
                    f"The untuned {kind} trial failed, as {self.journal.folder} records."
                    f" Check classifier.{kind} in the configuration, and repeat the command."
                )
            rivals = [
                trial
                for trial in self.journal.finished(kind, search.label if own else None)
                if trial is not first
                and all(trial.parameters.get(k) == first.parameters.get(k) for k in search.fixed)
            ][: search.trials - 1 if own else None]
            searched |= bool(rivals)
            firsts.append(self._part(first))
            groups.append([self._part(t) for t in best_few([first, *rivals], search.averaged)])
        plain = Choice(self.study, firsts, self.study.segmenter_weight)
        if not searched:
            return plain
        linear = None if "linear_share" in search.fixed else self._linear_logits
        # Beside a referee, held-out cases and other labs did best with the weight left alone.
        free_weight = "segmenter_weight" not in search.fixed and self.study.verdicts is None
        tuned = blend(self.study, groups, linear, free_weight)
        return tuned if tuned.score > plain.score else plain

    def choice_of(self, manifest: Manifest) -> Choice:
        """Returns the choice that a bundle of this run was packed from."""
        parts = []
        for member in manifest.members:
            if member.kind == "linear":
                logits = self._linear_logits
            elif trial := self.journal.find(member.kind, member.parameters):
                logits = self.journal.logits(trial)
            else:
                score = partial(Objective(self.study, self.workers.device).trial, member.kind)
                logits = self.workers.call(
                    "Scoring the bundle", partial(score, member.parameters)
                ).logits
            parts.append(Part(member.kind, member.parameters, logits, member.share))
        return Choice(self.study, parts, manifest.segmenter.weight if manifest.segmenter else 0)

    @cached_property
    def _linear_logits(self) -> np.ndarray:
        trial = partial(Objective(self.study).trial, "linear", LINEAR)
        return self.workers.call("Scoring a linear model", trial).logits

    def _part(self, trial: Trial) -> Part:
        return Part(cast(Kind, trial.classifier), trial.parameters, self.journal.logits(trial))


LIBRARIES = ("torch", "timm", "segmentation-models-pytorch", "xgboost", "onnxruntime")
CURVES = TypeAdapter(dict[str, Curve])
HIGHEST_FLOOR, HIGHEST_FLOOR_WITH_PATCHES = -1.0, 0.0
"""Of the candidates' cut. A segmenter that saw extra mitoses scores every cell higher."""

PATCHES_IN_A_HOME = 256


def curves_path(run: Run, manifest: Manifest) -> Path:
    return run.stage("models", manifest.model_id) / "curves.json"


def _fitted(objective: Objective, part: Part) -> tuple[bytes, Curve | None]:
    recorder = CurveRecorder("Accuracy")
    model = objective.fit(part.kind, part.parameters, curve=recorder)
    return model, recorder.curve() if recorder.values else None


def _homes(extractor: Extractor, study: Study, segmenter: SegmenterPart | None) -> list[Home]:
    """That of the classifier's images and, if a referee learnt from them, the extra patches'.

    A home holds such candidates as detection takes features of, or its own kind would look far.
    """
    plan, seen = extractor.plan, study.prior > (segmenter.candidate_logit if segmenter else -np.inf)
    if study.verdicts is not None:
        seen &= study.verdicts > REJECTED_LOGIT
    groups = [(plan.examples, study.features[seen | study.labels])]
    if extractor.referee and (patches := plan.extra_patches):
        some = patches[:: -(-len(patches) // PATCHES_IN_A_HOME)]
        embedded = extractor.features(list(map(View, some)), "Measuring the patches")
        groups.append((some, np.concatenate([rows for _, _, rows, _ in embedded])))
    looks = extractor.looks
    return [
        Home.of([looks[s.digest] for s in own if s.digest in looks], rows) for own, rows in groups
    ]


def pack(run: Run, extractor: Extractor, choice: Choice) -> Bundle:
    plan, study, backbone = extractor.plan, choice.study, extractor.backbone.notes
    contents, members, segmenter = extractor.backbone.load().contents, [], None
    curves = {"Fine-tuning": backbone.curve}
    referee, highest = None, HIGHEST_FLOOR_WITH_PATCHES if plan.extra_patches else HIGHEST_FLOOR
    if extractor.referee:
        second = extractor.referee.load()
        contents |= second.contents
        curves = {"Referee": second.notes.curve} | curves
        referee = RefereePart(
            shape=second.notes.shape, files=second.notes.files, weight=REFEREE_WEIGHT
        )
    if extractor.segmenter:
        notes = extractor.segmenter.notes
        contents |= extractor.segmenter.load().contents
        curves = {"Segmenter": notes.curve} | curves
        segmenter = SegmenterPart(
            shape=notes.shape,
            files=notes.files,
            candidate_logit=max(extractor.cut, min(highest, choice.floor_logit())),
            alone_logit=study.ranking(study.prior, study.folds).plateau_middle("f1"),
            weight=choice.segmenter_weight,
        )
    fit = partial(_fitted, Objective(study, extractor.workers.device))
    fits = extractor.workers.map("Fitting the classifiers", fit, choice.parts, worth=1)
    for part, (model, curve) in zip(choice.parts, fits, strict=True):
        name = file_name(part.kind, model, SUFFIXES[part.kind])
        contents[name] = model
        if curve:
            curves.setdefault({"xgboost": "XGBoost", "dbn": "DBN"}[part.kind], curve)
        columns = study.columns(part.parameters)
        members.append(
            Member(
                kind=part.kind,
                file=name,
                parameters=part.parameters,
                columns=columns,
                share=part.share,
            )
        )
    manifest = Manifest(
        homes=_homes(extractor, study, segmenter),
        positive=plan.training.positive,
        segmenter=segmenter,
        referee=referee,
        backbone=BackbonePart(shape=backbone.shape, files=backbone.files),
        members=members,
        decision=choice.decision(),
        origin=Origin(
            cases=plan.training.cases,
            images=[sample.digest for sample in plan.training.samples],
            synthetic=plan.synthetic,
            recipe=plan.recipe,
            study=study.key,
            search_score=choice.score if plan.folds.groups else None,
            versions={"mitoray": __version__}
            | {name: d.version for name in LIBRARIES for d in distributions(name=name)},
        ),
    )
    drawn = {name: curve for name, curve in curves.items() if curve}
    write_atomically(curves_path(run, manifest), CURVES.dump_json(drawn))
    return write_bundle(run.stage("models", manifest.model_id), manifest, contents)
