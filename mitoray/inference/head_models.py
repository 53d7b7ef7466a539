"""A head as a model of its own, and a model of patches as another's head."""

from dataclasses import replace
from pathlib import Path

from mitoray.errors import UsageError
from mitoray.inference.bundle import ATYPICAL, Bundle, Head, Networks, open_bundle
from mitoray.io.labels import canonicalise_labels
from mitoray.numerics import logit


def open_model(model: str | Path, atypical: str | Path | None = None) -> Bundle:
    """Opens a bundle. The patch model `atypical` takes the place of its head of that name."""
    if atypical is None:
        return open_bundle(model)
    bundle = open_bundle(model).in_memory()
    other = open_bundle(atypical).in_memory()
    own = other.manifest
    if own.positive != (ATYPICAL,) or own.networks.segmenter:
        raise UsageError(
            f"{atypical}: is no model of atypical patches. Train one on class folders of patches,"
            " with 'positive: [atypical]' and 'negative: [normal]' in their dataset.yaml."
        )
    # A head decides at one half.
    intercept = own.ensemble.intercept - float(logit(own.threshold))
    ensemble = own.ensemble.model_copy(update={"intercept": intercept})
    head = Head(classes=("normal", ATYPICAL), ensembles=[ensemble], backbone=own.networks.backbone)
    manifest = bundle.manifest.model_copy(
        update={"heads": bundle.manifest.heads | {ATYPICAL: head}}
    )
    contents = {**(other.contents or {}), **(bundle.contents or {})}
    return replace(bundle, manifest=manifest.share_backbones(), contents=contents)


def find_model_of(bundle: Bundle, positive: tuple[str, ...]) -> Bundle | None:
    """Returns what tells `positive` cells from others: the model, one of its heads, or nothing."""
    manifest = bundle.manifest
    if manifest.positive == positive:
        return bundle
    for head in manifest.heads.values():
        if len(head.classes) == 2 and canonicalise_labels(head.classes[1:]) == positive:
            changes = {
                "positive": positive,
                "networks": Networks(backbone=head.backbone or manifest.networks.backbone),
                "ensemble": head.ensembles[0],
                "threshold": 0.5,
                "heads": {},
                "references": [],
            }
            return replace(bundle, manifest=manifest.model_copy(update=changes))
    return None
