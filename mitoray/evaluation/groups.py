"""Scores for each value of a column of cases.csv, such as each tumour type."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mitoray.data.samples import Sample, name_own_case
from mitoray.evaluation.scores import Assessment, GroupScores, compute_pooled_figures
from mitoray.io.cases import read_case_column
from mitoray.io.folders import bare_name


def assign_groups(samples: Sequence[Sample], folders: Sequence[Path], by: str) -> dict[Sample, str]:
    """Returns each sample's value in the column `by` of its own folder's cases.csv.

    Values that differ only in letter case are one, spelled as the first of them.
    """
    columns = {folder.parts: read_case_column(folder, by) for folder in folders}
    spellings: dict[str, str] = {}
    groups = {}
    for sample in samples:
        home = max((top for top in columns if sample.path.parts[: len(top)] == top), key=len)
        value = columns[home].look_up(_list_names(sample))
        groups[sample] = spellings.setdefault(value.casefold(), value)
    return groups


def _list_names(sample: Sample) -> list[str]:
    """Returns what a table may call a sample's case. An image without one goes by its name."""
    if sample.case == name_own_case(sample.path, sample.digest):
        return [bare_name(sample.path), sample.path.name, sample.case]
    return [sample.case]


def add_group_scores(assessment: Assessment, by: str, groups: Mapping[Sample, str]) -> Assessment:
    """Returns the assessment with a row for each group, scored as that group alone would be."""
    members = defaultdict(list)
    for outcome in assessment.outcomes:
        members[groups[outcome.sample]].append(outcome)
    evaluation = assessment.evaluation
    rows = [
        GroupScores.model_validate(
            {
                "group": group,
                "cases": len({outcome.sample.case for outcome in members[group]}),
                **compute_pooled_figures(members[group], evaluation.threshold),
            }
        )
        for group in sorted(members, key=str.casefold)
    ]
    return replace(assessment, evaluation=evaluation.model_copy(update={"by": by, "groups": rows}))
