"""A run's configuration: defaults, then a preset, a file, `--set` and the flags."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, StringConstraints, field_validator, model_validator

from mitoray.classifiers.kinds import (
    ROW_SPACE,
    SPACES,
    ClassifierSettings,
    Kind,
    MemberKind,
    Parameters,
)
from mitoray.cluster.placement import Resources
from mitoray.domains import CACHED, Space, flatten_keys, is_domain, list_probes, read_space
from mitoray.errors import UsageError
from mitoray.evaluation.objectives import ONLY_FOR, Metric, MetricName
from mitoray.inference.bundle import PRETRAINED
from mitoray.io.folder_settings import Folder
from mitoray.io.labels import normalise_label
from mitoray.networks.config import (
    BackboneSettings,
    FinetuneSettings,
    SegmenterSettings,
)
from mitoray.search.ahba import AHBA, PaperAHBA
from mitoray.search.cboa import CBOA, PaperBOA, PaperCBOA
from mitoray.search.swarm import RandomSearch, Swarm
from mitoray.settings import Settings, read_mapping, validate
from mitoray.storage import as_path, is_remote

SWARMS: dict[str, type[Swarm]] = {
    "ahba": AHBA,
    "cboa": CBOA,
    "ahba-paper": PaperAHBA,
    "cboa-paper": PaperCBOA,
    "boa-paper": PaperBOA,
    "random": RandomSearch,
}

TUNE_SEARCHERS = ("optuna", "hyperopt")
"""Tune's own searchers that can be named. Each needs the library of its name."""

CUSTOM, NO_SEARCH = "custom", "none"

PLAIN_ROWS: Parameters = ClassifierSettings().model_dump(include=set(ROW_SPACE))
SEARCHED = (
    *dict.fromkeys(name for space in SPACES.values() for name in space),
    *ROW_SPACE,
    "linear_share",  # these two are searched after the trials, on their stored predictions
    "segmenter_weight",
)
DEFAULT_SPACE: Space = dict(flatten_keys({"classifier": SPACES | ROW_SPACE}))
NEVER_SEARCHED = ("data", "test", "mpp", "seed", "holdout", "search", "resources")
"""Trials that differed in these could not be compared."""

MOST_TRIALS = 10_000
"""The trials of a search that is given only its minutes."""


class SearchSettings(Settings):
    name: str = "ahba"
    trials: int = Field(20, ge=1)
    minutes: float | None = Field(None, gt=0)
    metric: MetricName | None = None
    precision: float = Field(0.8, gt=0, lt=1)
    scheduler: Literal["asha", "median"] | None = None
    callbacks: tuple[Literal["tensorboard", "mlflow"], ...] = ()
    folds: int = Field(3, ge=2)
    agents: int = Field(6, ge=3)
    chaotic_map: Literal[
        "logistic", "sine", "tent", "gauss", "sinusoidal", "singer", "iterative", "circle"
    ] = "logistic"
    stop_early: bool = True
    averaged: int = Field(8, ge=1, le=64)
    fixed: tuple[str, ...] = ()
    space: Space = DEFAULT_SPACE

    @model_validator(mode="before")
    @classmethod
    def _let_minutes_rule(cls, values: Any) -> Any:
        is_timed = isinstance(values, dict) and values.get("minutes")
        return {"trials": MOST_TRIALS} | values if is_timed else values

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name not in (known := [*SWARMS, *TUNE_SEARCHERS, NO_SEARCH]) and name != CUSTOM:
            raise ValueError(f"it is not one of {', '.join(map(repr, known))}")
        return name

    @field_validator("space", mode="before")
    @classmethod
    def _read_space(cls, values: Any) -> Any:
        space = read_space(values) if isinstance(values, Mapping) else {}
        for key, domain in space.items():
            if key.partition(".")[0] in NEVER_SEARCHED:
                raise ValueError(f"trials that differ in '{key}' could not be compared")
            if domain == {"choice": CACHED} and DEFAULT_SPACE.get(key) != domain:
                raise ValueError(f"the choice of '{key}' needs a list of options")
        return space or values

    @field_validator("fixed", "callbacks", mode="before")
    @classmethod
    def _single_name(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @property
    def label(self) -> str:
        """What the journal calls this search: its name, and any unusual option."""
        unusual = self.model_dump(include={"agents", "chaotic_map"}, exclude_defaults=True)
        return " ".join([self.name, *(f"{key}={value}" for key, value in unusual.items())])

    @property
    def stage_space(self) -> Space:
        """The part of the space that no trial on one table of features can vary."""
        return {key: own for key, own in self.space.items() if not _find_parameter(key)}

    def find_trial_space(self, kind: Kind) -> Space:
        """Returns what trials of a classifier vary, by the names of their parameters."""
        found = ((_find_parameter(key, kind), domain) for key, domain in self.space.items())
        return {name: domain for name, domain in found if name and name not in self.fixed}

    def choose_metric(self, is_detection: bool) -> Metric:
        kind = "fields" if is_detection else "patches"
        if self.metric and ONLY_FOR.get(self.metric, kind) != kind:
            raise UsageError(
                f"The metric {self.metric} says nothing of {kind}. Use f1, or another."
            )
        return Metric(self.metric, self.precision) if self.metric else Metric.usual(is_detection)

    def options(self) -> dict[str, Any]:
        """Returns the arguments of this search's swarm."""
        chaotic = issubclass(SWARMS[self.name], PaperCBOA)
        extra = {"chaotic_map": self.chaotic_map} if chaotic else {}
        return {"agents": self.agents, "budget": self.trials, **extra}


def _find_parameter(key: str, kind: str = r"(?:xgboost|dbn)") -> str | None:
    """Returns the name under which trials of a classifier have a key, if they do."""
    found = re.fullmatch(rf"classifier\.(?:{kind}\.(\w+)|({'|'.join(ROW_SPACE)}))", key)
    return found and (found[1] or found[2])


Values = dict[str, Any]
NO_BASE = "none"

PRESETS: dict[str, Values] = {
    "default": {},
    "thorough": {
        "backbone": {"orientations": 4},
        "classifier": {"name": "ensemble"},
        "search": {"trials": 40},
    },
    "ahbatl": {
        "from": NO_BASE,
        "segmenter": {"name": "pspnet", "channels": 48},
        "backbone": {"name": "resnet50.a1_in1k"},
        "finetune": {"epochs": 6, "optimiser": "adamax"},
        "classifier": {"name": "xgboost"},
        "search": {"name": "ahba"},
    },
    "mnsc": {
        "from": NO_BASE,
        "segmenter": {"name": "unet", "channels": 48},
        "backbone": {"name": "legacy_xception.tf_in1k", "neck": True},
        "finetune": {"epochs": 6},
        "classifier": {"name": "dbn"},
        "search": {"name": "cboa"},
    },
}

FOR_PATCHES: Values = {
    "backbone": {"orientations": 8},
    "classifier": {"name": "ensemble", "copies": 0},
}
"""Defaults of a run on patches alone. It has few cells to judge, so each can cost more."""

FOR_MIXED_DATA: Values = {
    "backbone": {"name": "resnet18.a1_in1k", "pool_um": [8.0, 16.0], "orientations": 4},
    "finetune": {"steps": "auto", "optimiser": "adamw", "learning_rate": 1e-3, "stain_jitter": 1.0},
}
"""Defaults of a detector with patches or tissue. Only a network can make much of those."""


class HeadSettings(Settings):
    """A further head, whose `classes` are labels of the training data's cells."""

    classes: tuple[str, ...] = Field(min_length=2)
    classifier: MemberKind = "linear"

    @field_validator("classes")
    @classmethod
    def _check_distinct(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(map(normalise_label, classes))) < len(classes):
            raise ValueError("it lists a class twice")
        return classes


class Config(Settings):
    model_config = ConfigDict(serialize_by_alias=True)

    preset: str = "default"
    base: str = Field(PRETRAINED, alias="from")
    data: tuple[Folder, ...] = ()
    test: tuple[Folder, ...] = ()
    mpp: float | None = None
    seed: int = Field(0, ge=0, lt=2**31)
    holdout: float = Field(0.2, ge=0, le=0.5)
    segmenter: SegmenterSettings = SegmenterSettings()
    backbone: BackboneSettings = BackboneSettings()
    finetune: FinetuneSettings = FinetuneSettings()
    classifier: ClassifierSettings = ClassifierSettings()
    heads: dict[Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]*$")], HeadSettings] = {}
    search: SearchSettings = SearchSettings()
    resources: Resources = Resources()

    @model_validator(mode="after")
    def _check_fixed(self) -> Self:
        if unknown := sorted(set(self.search.fixed) - set(SEARCHED)):
            raise ValueError(f"search.fixed names '{unknown[0]}', not one of {', '.join(SEARCHED)}")
        return self


def merge_settings(base: Values, *layers: Mapping[str, Any]) -> Values:
    """Merges layers of settings, of which later ones win key by key. A key may be a dotted path."""
    result = dict(base)
    for layer in layers:
        for key, value in layer.items():
            head, _, rest = str(key).partition(".")
            value = {rest: value} if rest else value
            if isinstance(value, Mapping) and not is_domain(value):
                below = result.get(head)
                value = merge_settings(below if isinstance(below, dict) else {}, value)
            result[head] = value
    return result


def unfold_settings(source: object, values: Mapping[str, Any]) -> Values:
    """Unfolds one layer's dotted keys, and refuses a setting that it gives two values."""
    entries = [{key: value} for key, value in values.items()]
    merged = merge_settings({}, *entries)
    one: Any = merge_settings({}, *reversed(entries))
    other: Any = merged
    path = []
    while isinstance(one, dict) and isinstance(other, dict) and one != other:
        path.append(next(key for key in one | other if one.get(key) != other.get(key)))
        one, other = one.get(path[-1]), other.get(path[-1])
    if path:
        raise UsageError(f"{source}: '{'.'.join(path)}' is both {one} and {other}. Keep one.")
    return merged


def read_config_file(path: Path) -> Values:
    """Reads a configuration. A relative folder is sought beside it, then in the working one."""
    if not path.is_file():
        raise UsageError(f"{path}: no such configuration file. Check the path.")
    values = migrate_config(unfold_settings(path, read_mapping(path)))
    for key in ("data", "test"):
        if key in values:
            values[key] = [
                _locate(entry, path.parent) for entry in list_folder_entries(values[key])
            ]
    validate(Config, values, path)
    return values


def migrate_config(values: Values) -> Values:
    """Converts settings of mitoray 0.3.0. A referee that trained becomes a backbone that does."""
    if not isinstance(referee := values.get("referee"), dict):
        return values
    values = {"from": NO_BASE} | {key: own for key, own in values.items() if key != "referee"}
    if not referee.get("steps") or values.get("finetune", {}).get("epochs"):
        return values
    shape = {"encoder": "name", "weights": "weights", "orientations": "orientations"}
    backbone = {new: referee[old] for old, new in shape.items() if old in referee}
    recipe = ("steps", "batch_size", "learning_rate", "stain_jitter")
    finetune = {name: referee[name] for name in recipe if referee.get(name) is not None}
    values.pop("backbone", None)
    return merge_settings(values, FOR_MIXED_DATA, {"backbone": backbone, "finetune": finetune})


def list_folder_entries(listed: Any) -> list[Values]:
    """Returns one folder or several, given as paths or with settings, as a list of settings."""
    entries = listed if isinstance(listed, list | tuple) else [listed] * (listed is not None)
    return [entry if isinstance(entry, dict) else {"path": entry} for entry in entries]


def _locate(entry: Values, beside: Path) -> Values:
    if "path" not in entry:
        return entry
    written = as_path(str(entry["path"]))
    if not is_remote(written):
        written = written.expanduser()
        if not written.is_absolute() and (nearby := beside / written.as_posix()).exists():
            written = nearby
    return entry | {"path": written}


def add_folders(values: Values, key: str, given: Any) -> Values:
    """Adds folders to those listed under `key`. One that is listed keeps its settings."""
    entries: dict[Path, Values] = {}
    for entry in list_folder_entries(values.get(key)) + list_folder_entries(given):
        path = as_path(str(entry.get("path", "")))
        entries.setdefault(path.resolve(), entry | ({"path": path} if "path" in entry else {}))
    return values | {key: list(entries.values())}


def resolve(values: Values, defaults: Values | None = None) -> Config:
    """Completes settings with their preset's and with `defaults`, and checks them."""
    preset = str(values.get("preset", "default"))
    if preset not in PRESETS:
        raise UsageError(f"There is no preset '{preset}'. Use one of: {', '.join(PRESETS)}.")
    if "referee" in values:
        raise UsageError(
            "The referee is now part of the backbone. Write finetune.steps for referee.steps, and"
            " backbone.name for referee.encoder."
        )
    layers = merge_settings(defaults or {}, PRESETS[preset], values)
    return check_config(layers)


def check_config(values: Values) -> Config:
    """Builds a configuration, and checks that its space holds only settings that could be given."""
    config = validate(Config, values, "Configuration")
    others = config.model_dump(exclude=set(NEVER_SEARCHED))
    for key, domain in config.search.space.items():
        for value in list_probes(domain):
            validate(Config, merge_settings(others, {key: value}), "search.space")
    return config
