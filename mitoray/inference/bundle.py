"""A model on disk: files named by their content, and a manifest that is written last."""

import datetime
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from mitoray.classifiers.kinds import MemberKind, Parameters
from mitoray.errors import MitorayError, UsageError
from mitoray.inference.familiarity import FamiliarityLimits, Reference
from mitoray.inference.grading import ErrorRates
from mitoray.inference.quality import QualityLimits
from mitoray.networks.config import (
    Columns,
    FileName,
    StoredBackbone,
    StoredReferee,
    StoredSegmenter,
)
from mitoray.storage import (
    as_path,
    compute_key,
    digest_bytes,
    link_or_copy,
    reach_path,
    write_atomically,
)

FORMAT_VERSION = 4
MANIFEST = "manifest.json"
NEVER_REJECTED = -1e9
"""As `rejected_logit`, it gives every cell all its orientations."""

UNCORRECTED = {"full_darkness": 0.0}
"""The quality limits of a model that is to see pale staining as it is."""

PRETRAINED = "pretrained"
ATYPICAL = "atypical"
"""The head, and its class, whose probability a result gives under that name."""


class Networks(BaseModel, frozen=True):
    """A model's networks. One that was trained on patches alone has no segmenter."""

    segmenter: StoredSegmenter | None = None
    referee: StoredReferee | None = None
    backbone: StoredBackbone | None = None

    @property
    def files(self) -> list[str]:
        stored = (network for _, network in self if network)
        return [name for network in stored for name in (network.onnx, network.safetensors)]


class InferenceSettings(BaseModel, frozen=True):
    """The numbers between pixels and features. A bundle stores them all, defaults included."""

    tissue_cell_um: float = 8.0  # the side of a cell of the tissue mask
    glass: int = 215  # tissue has less green than this,
    stain_margin: int = 4  # and more red or blue than green by over this
    faintest_glass: int = 232  # a tile with no less green than this in the overview is not read
    nucleus_red: int = 205  # haematoxylin absorbs red: what has more, over 2 µm, is no chromatin
    tile_px: int = 1056  # a multiple of every segmenter's grid
    seam_um: float = 2.0  # how far past its core a tile keeps peaks, so that none is lost
    candidate_logit: float = -9.0  # the segmenter's peaks above this are the candidates
    spacing_um: float = 6.0  # the least distance between two candidates
    centre_reach_um: float = 4.0  # how far from a patch's centre its segmenter logit is sought
    rejected_logit: float = -2.0  # a cell that gets no more is shown in no further orientation
    referee_cells: int = 4  # the side of the central square that a referee averages
    rejected_score: float = -6.0  # stands for the members' score where a referee has rejected
    quality: QualityLimits = QualityLimits()

    def with_candidate_logit(self, logit: float) -> "InferenceSettings":
        return self.model_copy(update={"candidate_logit": logit})


class Member(BaseModel, frozen=True):
    """A fitted classifier, which sees `columns` of the features."""

    kind: MemberKind
    file: FileName
    parameters: Parameters
    columns: Columns = ()
    weight: float = 1.0


class Ensemble(BaseModel, frozen=True):
    """Gives the probability of one class against the rest: sigmoid(slope * score + intercept).

    The score is the weighted sum of the members' logits and of the named networks' own.
    """

    members: list[Member]
    network_weights: dict[str, float] = {}
    slope: float = 1.0
    intercept: float = 0.0


class Head(BaseModel, frozen=True):
    """A further labelling of the candidates, with its cross-validated score if it has one.

    Each class has an ensemble, but of two classes only the second. They read the features of
    `backbone`, or else of the model's.
    """

    classes: tuple[str, ...]
    ensembles: list[Ensemble]
    balanced_accuracy: float | None = None
    backbone: StoredBackbone | None = None


class Base(BaseModel, frozen=True):
    """The model that training started from, and all that it had seen."""

    model: str
    cases: list[str]
    images: list[str]


class DataSummary(BaseModel, frozen=True):
    """Data as a methods section gives it. `positives` and `negatives` count cells by label."""

    date: datetime.date
    fields: int
    patches: int
    tissue: int
    cases: int
    area_mm2: float
    mpp: list[float]
    positives: dict[str, int]
    negatives: dict[str, int]
    folds: int
    folds_by: str


class Refit(BaseModel, frozen=True):
    """A calibration: its data, and what it changed."""

    data: DataSummary
    refitted: str


class Origin(BaseModel, frozen=True):
    """What the model has seen, and how it was chosen. Nothing here changes a result.

    `cases` and `images` include those of any `calibrations`. `search_score` is the mean of
    `fold_scores`, in `search_metric`. A model of mitoray 0.3.0 lacks all but that mean.
    """

    cases: list[str]
    images: list[str]
    synthetic: bool
    recipe: str
    versions: dict[str, str]
    search_score: float | None = None
    fold_scores: list[float] = []
    search_metric: str | None = None
    base: Base | None = None
    training: DataSummary | None = None
    calibrations: list[Refit] = []

    def list_seen(self) -> dict[str, list[str]]:
        """Returns the `cases` and the `images`, with those of the base."""
        sources = [self, self.base] if self.base else [self]
        names = "cases", "images"
        return {name: [one for own in sources for one in getattr(own, name)] for name in names}


class Manifest(BaseModel, frozen=True):
    """Everything about a model but its weights.

    `ensemble` and `threshold` decide what is `positive`. `segmenter_threshold` is the logit at
    which the segmenter would decide alone, for comparison.
    """

    format: Literal["mitoray-bundle"] = "mitoray-bundle"
    format_version: int = FORMAT_VERSION
    positive: tuple[str, ...]
    networks: Networks
    inference: InferenceSettings = InferenceSettings()
    ensemble: Ensemble
    threshold: float
    segmenter_threshold: float | None = None
    errors: ErrorRates = ErrorRates()
    heads: dict[str, Head] = {}
    references: list[Reference] = []
    familiarity: FamiliarityLimits = FamiliarityLimits()
    origin: Origin

    @property
    def members(self) -> list[Member]:
        """The members of every ensemble."""
        ensembles = [self.ensemble, *(e for head in self.heads.values() for e in head.ensembles)]
        return [member for ensemble in ensembles for member in ensemble.members]

    @property
    def files(self) -> list[str]:
        own = [Networks(backbone=head.backbone) for head in self.heads.values()]
        names = [name for networks in (self.networks, *own) for name in networks.files]
        return list(dict.fromkeys(names + [member.file for member in self.members]))

    def share_backbones(self) -> "Manifest":
        """Lets each head whose backbone is the model's read the features that are there anyway."""
        shared = {"backbone": None}
        heads = {
            name: head.model_copy(update=shared)
            if head.backbone == self.networks.backbone
            else head
            for name, head in self.heads.items()
        }
        return self.model_copy(update={"heads": heads})

    @property
    def classifier_kinds(self) -> list[str]:
        return list(dict.fromkeys(member.kind for member in self.ensemble.members))

    @property
    def tells_atypical(self) -> bool:
        return ATYPICAL in self.heads and ATYPICAL in self.heads[ATYPICAL].classes

    @property
    def model_id(self) -> str:
        """A hash of every number and file that a result depends on."""
        return compute_key(self.model_dump(mode="json", exclude={"origin", "format_version"}))[:12]


def name_file(role: str, content: bytes, suffix: str) -> str:
    """Names a bundle's file after its content."""
    return f"{role}-{digest_bytes(content)}{suffix}"


@dataclass(frozen=True)
class Bundle:
    """A manifest with its files, which are in `folder` or else in `contents`."""

    folder: Path
    manifest: Manifest
    contents: Mapping[str, bytes] | None = None

    @classmethod
    def from_values(cls, manifest: dict[str, Any], contents: Mapping[str, bytes]) -> "Bundle":
        return cls(Path(), Manifest.model_validate(manifest), contents)

    def in_memory(self) -> "Bundle":
        """Returns the bundle with all its files read, for a node that does not see its folder."""
        return replace(self, contents={name: self.read(name) for name in self.manifest.files})

    def read(self, name: str) -> bytes:
        """Returns the content of one of the bundle's files, checked against its name."""
        if self.contents is not None:
            return self.contents[name]
        path = self.folder / name
        content = path.read_bytes() if path.is_file() else b""
        if name_file(name.partition("-")[0], content, path.suffix) != name:
            raise MitorayError(f"{path}: is missing or damaged. Copy the whole bundle again.")
        return content


def locate_model(model: str | Path) -> Path:
    """Returns a model's place. `pretrained` is the shipped one, unless there is such a path."""
    if str(model) == PRETRAINED and not Path(PRETRAINED).exists():
        return Path(__file__).parents[1] / PRETRAINED
    return as_path(model)


def open_bundle(model: str | Path) -> Bundle:
    """Opens a bundle, the bundle of a run folder, or `pretrained`."""
    place = reach_path(locate_model(model))
    for folder in (place, place / "bundle"):
        if (folder / MANIFEST).is_file():
            return Bundle(folder, _read_manifest(folder / MANIFEST))
    raise UsageError(
        f"{model}: holds no trained model. Name 'pretrained', a bundle or a finished run; to"
        " finish an interrupted run, repeat its 'mitoray train' command."
    )


def _read_manifest(path: Path) -> Manifest:
    try:
        values = json.loads(path.read_bytes())
        if values["format_version"] > FORMAT_VERSION:
            raise MitorayError(f"{path}: was written by a newer mitoray. Upgrade mitoray.")
        return Manifest.model_validate(migrate_manifest(values))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise MitorayError(
            f"{path}: is damaged, or no mitoray manifest. Copy the whole bundle again."
        ) from None


def migrate_manifest(values: dict[str, Any]) -> dict[str, Any]:
    """Converts a manifest of format 3, which scored with today's default `InferenceSettings`."""
    if values["format_version"] == FORMAT_VERSION:
        return values
    parts = {name: values[name] for name in Networks.model_fields if values[name]}
    total = sum(member["share"] for member in values["members"])
    ensemble = values["decision"] | {
        "members": [member | {"weight": member["share"] / total} for member in values["members"]],
        "network_weights": {name: p["weight"] for name, p in parts.items() if "weight" in p},
    }
    segmenter = parts.get("segmenter", {})
    inference: dict[str, Any] = {"quality": UNCORRECTED}
    if segmenter:
        inference["candidate_logit"] = segmenter["candidate_logit"]
    return {
        "positive": values["positive"],
        "networks": {name: {"config": p["shape"], **p["files"]} for name, p in parts.items()},
        "inference": inference,
        "ensemble": ensemble,
        "threshold": values["decision"]["threshold"],
        "segmenter_threshold": segmenter.get("alone_logit"),
        "references": [
            home | {"stain": home["look"], "stain_spread": home["look_spread"]}
            for home in values["homes"]
        ],
        "origin": values["origin"],
    }


def write_bundle(folder: Path, manifest: Manifest, contents: Mapping[str, bytes]) -> Bundle:
    """Writes a bundle. The folder holds a whole model throughout: the old one, then the new."""
    for name in manifest.files:
        write_atomically(folder / name, contents[name])
    return _complete(folder, manifest)


def copy_bundle(bundle: Bundle, folder: Path) -> None:
    """Copies a bundle as safely as `write_bundle` writes one, sharing its files where it can."""
    if (folder / MANIFEST).exists() and open_bundle(folder).manifest == bundle.manifest:
        return
    for name in bundle.manifest.files:
        link_or_copy(bundle.folder / name, folder / name)
    _complete(folder, bundle.manifest)


def _complete(folder: Path, manifest: Manifest) -> Bundle:
    before = open_bundle(folder).manifest.files if (folder / MANIFEST).exists() else []
    write_atomically(folder / MANIFEST, manifest.model_dump_json(indent=1))
    for name in set(before) - set(manifest.files):
        (folder / name).unlink(missing_ok=True)
    return Bundle(folder, manifest)
