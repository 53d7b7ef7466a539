"""Fits the chosen classifiers on every row, and writes the bundle."""

from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter

from mitoray.classifiers.learners import SUFFIXES, learner
from mitoray.common.curves import Curve, CurveRecorder
from mitoray.common.device import best_device, cpu_count
from mitoray.common.files import write_atomically
from mitoray.common.progress import bar
from mitoray.pipeline.bundle import Bundle, file_name, write_bundle
from mitoray.pipeline.manifest import BackbonePart, Manifest, Member, Origin, SegmenterPart
from mitoray.training.extraction import Extractor
from mitoray.training.run import Run
from mitoray.training.selection import Choice
from mitoray.training.study import Study

LIBRARIES = ("mitoray", "torch", "timm", "segmentation-models-pytorch", "xgboost", "onnxruntime")
CURVES = TypeAdapter(dict[str, Curve])


def curves_path(run: Run, manifest: Manifest) -> Path:
    return run.stage("models", manifest.model_id) / "curves.json"


def pack(run: Run, extractor: Extractor, study: Study, choice: Choice) -> Bundle:
    plan, backbone = extractor.plan, extractor.backbone.notes
    contents, members, segmenter = extractor.backbone.contents(), [], None
    curves = {"Fine-tuning": backbone.curve}
    if extractor.segmenter:
        notes = extractor.segmenter.notes
        contents |= extractor.segmenter.contents()
        curves = {"Segmenter": notes.curve} | curves
        segmenter = SegmenterPart(
            shape=notes.shape,
            files=notes.files,
            candidate_logit=extractor.cut,
            alone_logit=study.ranking(study.prior, study.folds).plateau_middle("f1"),
            weight=study.segmenter_weight,
        )
    for trial in bar("Fitting the classifier", items=choice.trials):
        kind, recorder = trial.classifier, CurveRecorder("Accuracy")
        rows = learner(kind, study.features, study.labels, best_device(), cpu_count())
        model = rows.fit(trial.parameters, study.seed, recorder)
        name = file_name(kind, model, SUFFIXES[kind])
        contents[name] = model
        curves[{"xgboost": "XGBoost", "dbn": "DBN"}[kind]] = recorder.curve()
        members.append(Member(kind=kind, file=name, parameters=trial.parameters))
    manifest = Manifest(
        positive=plan.training.positive,
        segmenter=segmenter,
        backbone=BackbonePart(shape=backbone.shape, files=backbone.files),
        members=members,
        decision=choice.decision,
        origin=Origin(
            cases=plan.training.cases,
            images=[sample.digest for sample in plan.training.samples],
            synthetic=plan.synthetic,
            recipe=plan.recipe,
            study=study.key,
            search_score=choice.score if plan.folds.groups else None,
            versions={library: version(library) for library in LIBRARIES},
        ),
    )
    drawn = {name: curve for name, curve in curves.items() if curve}
    write_atomically(curves_path(run, manifest), CURVES.dump_json(drawn))
    return write_bundle(run.bundle_folder, manifest, contents)
