"""Results as text for a terminal."""

from __future__ import annotations

import json
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mitoray.api.calibration import Calibration
    from mitoray.api.cross_validation import CrossValidation
    from mitoray.api.detection import Batch
    from mitoray.api.downloading import Download
    from mitoray.api.inspection import Summary
    from mitoray.api.reviewing import Sheet
    from mitoray.evaluation.comparison import Comparison
    from mitoray.evaluation.scores import Evaluation, Scores
    from mitoray.inference.results import Classification, Detections
    from mitoray.training.history import Status, StoredModel

MAX_ROWS = 20


def notes(messages: list[str]) -> list[str]:
    return [f"Note: {message}" for message in messages]


def _some(rows: list[str], kind: str = "cases") -> list[str]:
    hidden = len(rows) - MAX_ROWS
    return rows if hidden <= 0 else [*rows[:MAX_ROWS], f"  and {hidden} more {kind}: see --json"]


def download(result: Download) -> str:
    return (
        f"Images      {result.images} ({result.fetched} new)\n"
        f"Credit      {result.credit}\n"
        f"To train on them:\n{result.command}"
    )


def summary(data: Summary) -> str:
    plain = f", {data.unlabelled} of unlabelled tissue" if data.unlabelled else ""
    lines = [
        f"Images      {data.images} ({data.fields} fields, {data.patches} patches{plain})",
        f"Cases       {data.cases}",
        f"Positives   {data.mitoses} ({', '.join(data.positive)})",
        f"Negatives   {data.lookalikes} marked",
        f"Area        {data.area_mm2:.2f} mm²",
        f"Disk        {data.disk_gb:.2f} GB to train with the default settings",
        f"Resolution  {', '.join(map(str, data.mpp))} µm/px",
    ]
    rows = [f"  {row.case}: {row.images} images, {row.mitoses} positives" for row in data.by_case]
    return "\n".join(lines + _some(rows))


def _figure(scores: Scores, name: str) -> str:
    return _format(getattr(scores, name), scores.intervals.get(name))


def _format(value: float | None, interval: tuple[float, float] | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:.3f}" + (f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else "")


def evaluation(result: Evaluation) -> str:
    from mitoray.evaluation.scores import NAMES

    main = result.headlines[0]
    lines = [f"{NAMES[name]:<19}{_figure(result, name)}" for name in result.headlines]
    lines.append(f"{'Counts':<19}{result.tp} hits, {result.fn} misses, {result.fp} false alarms")
    if result.kind == "fields":
        lines.append(f"{'Count error':<19}{_figure(result, 'count_error')} of the truth, by case")
        if scores := result.score_agreement:
            lines.append(f"{'Scores agree':<19}in {scores.agreeing} of {scores.cases} cases")
    if result.segmenter_f1 is not None:
        lines.append(f"{'Segmenter alone':<19}F1 {_figure(result, 'segmenter_f1')}")
    if result.mpp:
        lines.append(f"{'Resolution':<19}{', '.join(map(str, result.mpp))} µm/px")
    lines += _some(
        [
            f"  {row.case}: {NAMES[main]} {_figure(row, main)},"
            f" counted {row.tp + row.fp} for {row.tp + row.fn}"
            for row in result.cases
        ]
    )
    if result.by:
        lines.append(f"By {result.by}")
    for row in result.groups:
        figures = ", ".join(f"{NAMES[name]} {_figure(row, name)}" for name in result.headlines[:3])
        drawn = "; intervals over images" if row.intervals and row.resampled == "images" else ""
        lines.append(f"  {row.group}: {figures}, in {row.cases} case{'s' * (row.cases > 1)}{drawn}")
    if result.report:
        lines.append(f"{'Report':<19}{result.report}")
    return "\n".join(lines + notes(result.notes))


def cross_validation(result: CrossValidation) -> str:
    """Formats the pooled scores and, for a single split, the papers' table of both its parts."""
    lines = []
    for part in ("training", "test") * ("training" in result.papers):
        titles = "".join(f"{name:>11}" for name in ("Accuracy", "Precision", "F", "MCC", "G"))
        lines.append(f"{f'The {part} part':<19}{titles}")
        for name, row in result.papers[part].items():
            lines.append(f"  {name:<17}" + "".join(f"{value:>11.2f}" for value in row.values()))
    return "\n".join([*lines, f"On {result.images} held-out images:", evaluation(result)])


def comparison(result: Comparison) -> str:
    from mitoray.evaluation.scores import NAMES

    first, second = result.first, result.second
    lines = [f"{'':<19}{first.model:<14}{second.model:<14}Second less first"]
    for name in first.headlines:
        both = "".join(f"{_format(getattr(own, name), None):<14}" for own in (first, second))
        gain = result.differences[name]
        lines.append(f"{NAMES[name]:<19}{both}{_format(gain.value, gain.interval)}")
    verdict = f"The {result.better} model" if result.better else "Neither model"
    lines.append(
        f"{verdict} is better beyond noise, by {NAMES[first.headlines[0]]} over resampled"
        f" {first.resampled}. They differ on {len(result.cells)} cells."
    )
    rows = [
        f"  {cell.image} ({cell.x:g}, {cell.y:g}): only the {cell.called_by} calls it,"
        f" {'rightly' if cell.positive else 'wrongly'}"
        for cell in sorted(result.cells, key=lambda cell: -cell.probability)
    ]
    return "\n".join(lines + _some(rows, "cells") + notes(result.notes))


def status(run: Status) -> str:
    stages = ", ".join(f"{name} {'done' if done else 'to do'}" for name, done in run.stages.items())
    ends = {"stopped early": run.stopped_trials, "failed": run.failed_trials}
    cut_short = "".join(f", {count} {end}" for end, count in ends.items() if count)
    planned = f" of {run.trials_planned}" if run.trials_planned and run.state != "done" else ""
    left = (
        "" if run.seconds_left is None else f", with about {timedelta(0, run.seconds_left)} to go"
    )
    lines = [
        f"{'State':<19}{run.state}{left}",
        f"{'Stages':<19}{stages}",
        f"{'Trials':<19}{run.trials}{planned}{cut_short}",
    ]
    if run.best:
        lines.append(
            f"{'Best trial':<19}{run.best.number}, {run.best.classifier} ({run.best.searcher}),"
            f" search score {run.best.score:.3f} ({run.metric}): not a measure of quality"
        )
    if run.model:
        lines.append(f"{'Model':<19}{run.model}")
    if run.report:
        lines.append(f"{'Report':<19}{run.report}")
    if run.quality:
        lines += [f"\nOn {run.quality.images} images of unseen cases:", evaluation(run.quality)]
    for own in run.evaluations:
        figures = [
            f"{n} {_format(value, own.intervals.get(n))}" for n, value in own.figures.items()
        ]
        seen = f", {own.seen_in_training} of them seen in training" * bool(own.seen_in_training)
        lines.append(f"{'Evaluated':<19}{own.data}, {own.images} images{seen}: {figures[0]}")
    return "\n".join(lines + notes(run.notes))


def models(stored: list[StoredModel]) -> str:
    """Formats a table of models, in which a star marks the run's bundle."""
    from mitoray.evaluation.scores import NAMES

    lines = [f"  {'Model':<14}{'Made (UTC)':<18}{'By':<7}{'Search':<8}{'Classifiers':<22}Held out"]
    for row in stored:
        search = "-" if row.search_score is None else f"{row.search_score:.3f}"
        quality = "-"
        if row.quality:
            name = row.quality.headlines[0]
            quality = f"{NAMES[name]} {_figure(row.quality, name)} on {row.quality.images} images"
        lines.append(
            f"{'*' if row.current else ' '} {row.model:<14}{row.made:%Y-%m-%d %H:%M}  "
            f"{row.command or '-':<7}{search:<8}{', '.join(row.classifiers):<22}{quality}"
        )
    return "\n".join(lines)


def models_as_json(stored: list[StoredModel]) -> str:
    return json.dumps([row.model_dump(mode="json") for row in stored], indent=1)


def calibration(result: Calibration) -> str:
    from mitoray.evaluation.scores import NAMES

    return "\n".join(
        [
            f"{'Refitted':<19}{result.refitted}",
            f"{NAMES[result.measure]:<19}{result.before:.3f} before, {result.after:.3f} after",
            *_list_count_ratios(result),
            f"{'Measured on':<19}{result.images} images with {result.mitoses} positives, each left"
            f" out of its fit ({result.folds} folds by {result.folds_by})",
            f"{'Model':<19}{result.out}",
            "Note: this figure chose among a few options, so it is a little optimistic.",
        ]
    )


def _list_count_ratios(result: Calibration) -> list[str]:
    if not (result.count_before and result.count_after):
        return []
    before, after = (
        _format(c.ratio, c.interval) for c in (result.count_before, result.count_after)
    )
    return [f"{'Count over truth':<19}{before} before, {after} after"]


def sheets(batch: Batch[Sheet]) -> str:
    return "\n".join(f"{path}\t{s.file}\t{s.questions}" for path, s in batch.results.items())


def counts(batch: Batch[Detections]) -> str:
    return "\n".join(f"{path}\t{result.count}" for path, result in batch.results.items())


def classes(batch: Batch[Classification]) -> str:
    rows = ((path, r.label, r.probability, r.atypical) for path, r in batch.results.items())
    return "\n".join("\t".join(str(cell) for cell in row if cell is not None) for row in rows)


def classes_as_json(batch: Batch[Classification]) -> str:
    rows = [{"image": str(path), **result.model_dump()} for path, result in batch.results.items()]
    return json.dumps(rows, indent=1)
