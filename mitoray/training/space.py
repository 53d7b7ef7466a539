"""What a trial can vary: the classifier's parameters, its columns, and the weights of its rows."""

from mitoray.classifiers.settings import SPACES, ClassifierSettings, Kind, Parameters
from mitoray.features.columns import ALL, Layout
from mitoray.search.axes import Axis

PLAIN_ROWS: Parameters = {"layer": ALL, "pool_um": ALL, "positive_weight": 1.0, "case_balance": 0.0}
BLENDED = ("linear_share", "segmenter_weight")
"""Searched after the trials, on their stored predictions."""

SEARCHED = (
    *dict.fromkeys(name for kind in SPACES.values() for name in kind),
    *PLAIN_ROWS,
    *BLENDED,
)


def untuned(classifier: ClassifierSettings, kind: Kind) -> Parameters:
    return classifier.untuned(kind) | PLAIN_ROWS


def trial_space(kind: Kind, layout: Layout, fixed: tuple[str, ...] = ()) -> dict[str, Axis]:
    axes = {
        name: (Axis.integers if isinstance(span.low, int) else Axis)(span.low, span.high, span.log)
        for name, span in SPACES[kind].items()
    }
    axes |= {"positive_weight": Axis(0.3, 4.0, log=True), "case_balance": Axis(0.0, 1.0)}
    for name, cached in (("layer", layout.layers), ("pool_um", layout.pools_um)):
        if len(cached) > 1:
            axes[name] = Axis.choice([ALL, *cached])
    return {name: axis for name, axis in axes.items() if name not in fixed}
