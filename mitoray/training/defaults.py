"""The defaults that depend on a run's kind of data, and on the model that it starts from."""

from collections.abc import Sequence

from mitoray.data.samples import Dataset
from mitoray.errors import UsageError
from mitoray.inference.bundle import Manifest, open_bundle
from mitoray.io.labels import canonicalise_labels
from mitoray.progress import log
from mitoray.training.config import (
    FOR_MIXED_DATA,
    FOR_PATCHES,
    NO_BASE,
    PRESETS,
    Config,
    Values,
    merge_settings,
    resolve,
)

FOR_ADAPTING: dict[str, Values] = {
    "segmenter": {"segmenter": {"learning_rate": 5e-4}},
    "backbone": {"finetune": {"optimiser": "adamw", "learning_rate": 2e-4, "stain_jitter": 1.0}},
}


def resolve_for(data: Dataset, values: Values) -> tuple[Config, str | None, tuple[str, ...]]:
    """Completes settings. Also returns the base model's id, and the networks that it gives."""
    plain = resolve(values)
    base = None if plain.base == NO_BASE else open_bundle(plain.base).manifest
    inherited = _list_inherited(base, data, values) if base else ()
    defaults = {} if data.trains_detector else FOR_PATCHES
    is_mixed = data.trains_detector and len(data.fields) < len(data.samples)
    if is_mixed and not plain.finetune.epochs and "backbone" not in inherited:
        defaults = FOR_MIXED_DATA
    if not (base and inherited):
        if base and "from" in values:
            log.warning(f"{plain.base}: has no network that fits these settings, so it is unused.")
        return resolve(values | {"from": NO_BASE}, defaults), None, ()
    own = [_describe_network(base, name, data) for name in inherited]
    return resolve(values, merge_settings({}, *own, defaults)), base.model_id, inherited


def _list_inherited(base: Manifest, data: Dataset, values: Values) -> tuple[str, ...]:
    """Returns the base's networks, but for those that the settings describe otherwise."""
    if not data.trains_detector:
        return ("backbone",) if _fits(base, "backbone", values) else ()
    if canonicalise_labels(base.positive) != data.positive and "from" not in values:
        return ()  # a detector of mitoses is no start for one of other cells
    return tuple(name for name in ("segmenter", "backbone") if _fits(base, name, values))


def _fits(base: Manifest, name: str, values: Values) -> bool:
    """Tells whether the base has a network of this name that no given setting contradicts."""
    config, network = resolve(values), getattr(base.networks, name)
    if network is None:
        return False
    if name == "backbone":  # fine-tuning through a new linear layer starts from ImageNet
        finetune = config.finetune
        if finetune.epochs or (finetune.steps and not network.config.logit):
            return False
    keys = merge_settings(PRESETS[config.preset], values).get(name, {})
    given = getattr(config, name).model_dump(include=set(keys))
    own = network.config.model_dump(exclude={"orientations"}) | {"weights": "pretrained"}
    return all(own.get(key, value) == value for key, value in given.items())


def _describe_network(base: Manifest, name: str, data: Dataset) -> Values:
    """Returns the settings that an inherited network has, and those for adapting it."""
    shape = getattr(base.networks, name).config.model_dump()
    values = merge_settings(FOR_ADAPTING[name], {name: shape})
    if name == "segmenter":
        weight = base.ensemble.network_weights.get(name, 0)
        return values | {"classifier": {"segmenter_weight": weight}}
    if values[name].pop("logit") and data.trains_detector:
        values["finetune"]["steps"] = "auto"
    return values


def check_steps(config: Config, inherited: Sequence[str]) -> None:
    """Refuses settings that would leave a network untrained, or train it in two ways."""
    finetune = config.finetune
    is_trained = finetune.epochs or finetune.steps or "backbone" in inherited
    if config.backbone.neck and not is_trained:
        raise UsageError("backbone.neck starts untrained. Set finetune.epochs above 0.")
    if finetune.epochs and finetune.steps:
        raise UsageError("finetune.epochs and finetune.steps are both set. Make one of them 0.")
    if not config.segmenter.steps and "segmenter" not in inherited:
        raise UsageError("segmenter.steps is 0, but no base model gives one. Set it to 'auto'.")
