"""Fits the chosen classifiers on every row, and writes the bundle among the run's models."""

from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from mitoray import __version__
from mitoray.classifiers.learners import SUFFIXES
from mitoray.common.curves import Curve, CurveRecorder
from mitoray.common.files import write_atomically
from mitoray.data.views import View
from mitoray.pipeline.bundle import Bundle, file_name, write_bundle
from mitoray.pipeline.familiarity import Home
from mitoray.pipeline.manifest import (
    BackbonePart,
    Manifest,
    Member,
    Origin,
    RefereePart,
    SegmenterPart,
)
from mitoray.segment.referee import REJECTED_LOGIT
from mitoray.training.extraction import Extractor
from mitoray.training.objective import Objective
from mitoray.training.run import Run
from mitoray.training.selection import REFEREE_WEIGHT, Choice, Part
from mitoray.training.study import Study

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
