"""Sums up the data that a model was fitted to, for its reports."""

from collections import Counter
from datetime import date

from mitoray.data.samples import Dataset
from mitoray.data.splits import Folds
from mitoray.inference.bundle import DataSummary


def summarise_data(data: Dataset, folds: Folds) -> DataSummary:
    cells = [cell for sample in data.samples for cell in sample.cells]
    return DataSummary(
        date=date.today(),
        fields=len(data.fields),
        patches=len(data.patches),
        tissue=len(data.tissue),
        cases=len(data.cases),
        area_mm2=round(sum(sample.area_mm2 for sample in (*data.fields, *data.tissue)), 3),
        mpp=sorted({sample.mpp for sample in data.samples}),
        positives=Counter(cell.label.casefold() for cell in cells if cell.positive),
        negatives=Counter(cell.label.casefold() for cell in cells if not cell.positive),
        folds=len(folds.groups),
        folds_by=folds.unit,
    )
