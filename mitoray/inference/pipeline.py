"""The one path from an image to probabilities: propose, embed, score.

`detect`, `evaluate`, `calibrate`, a run's held-out figure and the service all take it, and every
number that it uses is in the bundle's manifest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mitoray.classifiers.kinds import Scorer, load_scorer
from mitoray.device import choose_device
from mitoray.errors import MitorayError, UsageError
from mitoray.inference import results
from mitoray.inference.bundle import (
    NEVER_REJECTED,
    Bundle,
    Ensemble,
    Head,
    InferenceSettings,
    Networks,
)
from mitoray.inference.candidates import Cells
from mitoray.inference.counting import Basis, count_scan
from mitoray.inference.extractor import Extractor, find_accepted
from mitoray.inference.familiarity import sketch_offsets
from mitoray.inference.head_models import open_model
from mitoray.inference.results import WINDOW_MM2, Classification, Detections, Segmentation
from mitoray.inference.scanning import Scan, Watcher
from mitoray.io.folder_settings import find_nearest_mpp
from mitoray.io.images import Image, Raster, check_patch_size
from mitoray.io.reading import FIELD, ImageSource, locate, name_of, open_raster
from mitoray.networks.config import select_columns
from mitoray.numerics import sigmoid
from mitoray.storage import reach_path

PATCHES_AT_ONCE = 32
LEAST_FOR_OWN_BACKBONE = 0.01
"""A head with a backbone of its own passes over less probable cells, which are most."""


class Pipeline:
    """A model, ready to use. Its networks and classifiers open when they are first needed."""

    def __init__(self, bundle: Bundle, device: str = "cpu") -> None:
        self.bundle = bundle
        self.device = device
        self.manifest = manifest = bundle.manifest
        self.model_id = manifest.model_id
        own = {name: head.backbone for name, head in manifest.heads.items() if head.backbone}
        settings = manifest.inference.model_copy(update={"rejected_logit": NEVER_REJECTED})
        self._head_extractors = {
            name: Extractor(Networks(backbone=backbone), settings, bundle.read, device)
            for name, backbone in own.items()
        }
        self.extractor = Extractor(manifest.networks, manifest.inference, bundle.read, device)
        self.extractor.further_sizes = [backbone.config.patch_size for backbone in own.values()]

    def detect(
        self,
        image: ImageSource,
        mpp: float | None = None,
        *,
        roi: str | Path | None = None,
        roi_classes: Sequence[str] = (),
        hotspot_mm2: float = WINDOW_MM2,
        threshold: float | None = None,
    ) -> Detections:
        """Finds the mitoses in an image or a slide.

        Args:
            image: A path or URI, a file's bytes, a PIL image, or RGB uint8 of shape (h, w, 3).
            mpp: Micrometres per pixel. By default, from dataset.yaml or from the file.
            roi: A file of outlines to keep to, such as QuPath's GeoJSON.
            roi_classes: The classes of those outlines that count, if there are several.
            hotspot_mm2: The area of the hotspot.
            threshold: The probability from which a cell counts. By default, the model's own.

        Raises:
            MitorayError: The image cannot be read, or the model has no segmenter.
        """
        with open_raster(image, settle_mpp(image, mpp)) as raster:
            shape = read_region(roi, raster, roi_classes)
            return self.count(self.scan(raster, shape), hotspot_mm2, threshold)[0]

    def segment(self, image: ImageSource, mpp: float | None = None) -> Segmentation:
        """Returns the segmenter's candidates in a field, and their mask. See `detect`."""
        with open_raster(image, settle_mpp(image, mpp), limit=FIELD) as raster:
            return self.list_candidates(self.extractor.scanner.scan(raster))

    def classify(self, patch: ImageSource, mpp: float | None = None) -> Classification:
        """Classifies the cell in the middle of a patch. See `detect`."""
        cells = self.extractor.propose_centres([read_patch(patch, settle_mpp(patch, mpp))])
        return self.list_classes(self.judge(cells))[0]

    def open(self) -> "Pipeline":
        """Opens every network and classifier now, so that a damaged one shows."""
        try:
            for name, network in self.manifest.networks:
                if network:
                    self.extractor.open(name)
            for extractor in self._head_extractors.values():
                extractor.open("backbone")
            self._scorers  # noqa: B018
        except MitorayError:
            raise
        except Exception as error:  # each engine has its own
            cause = " ".join(str(error).split())
            raise MitorayError(
                f"{self.bundle.folder}: the model does not open on the {self.device} ({cause})."
                " If its files are damaged, copy or train it again."
            ) from error
        return self

    def scan(self, raster: Raster, roi: Any = None, watch: Watcher | None = None) -> Scan:
        """Proposes and judges candidates, tile by tile. See `Scanner.scan`."""
        return self.extractor.scanner.scan(raster, self.judge, roi, watch)

    def judge(self, cells: Cells) -> Cells:
        """Embeds and scores proposed cells."""
        scored = self.score(self.extractor.embed(cells, skip_rejected=True))
        is_likely = scored.probabilities >= min(LEAST_FOR_OWN_BACKBONE, self.manifest.threshold)
        for name, extractor in self._head_extractors.items():
            rows = self._score_head(self.manifest.heads[name], extractor.embed(cells[is_likely]))
            scored.heads[name] = _scatter(rows, is_likely)
        return scored

    def select_candidates(self, cells: Cells) -> Cells:
        """Keeps those of a field's cells that `scan` finds, from a scan at a lower threshold."""
        return cells[cells.logits["segmenter"] > self.manifest.inference.candidate_logit]

    def score(self, cells: Cells) -> Cells:
        """Trades embedded cells' features for probabilities."""
        manifest = self.manifest
        accepted = find_accepted(cells.logits, len(cells), manifest.inference)
        embedded = cells[accepted]
        shared = {name: head for name, head in manifest.heads.items() if not head.backbone}
        heads = {name: self._score_head(head, embedded) for name, head in shared.items()}
        return Cells(
            points_um=cells.points_um,
            logits=cells.logits,
            outlines_um=cells.outlines_um,
            probabilities=sigmoid(self.compute_log_odds(cells)),
            heads={name: _scatter(rows, accepted) for name, rows in heads.items()},
            offsets=_scatter(sketch_offsets(manifest.references, embedded.features), accepted),
        )

    def compute_log_odds(self, cells: Cells) -> np.ndarray:
        """Returns the log odds that embedded cells are positive."""
        ensemble, settings = self.manifest.ensemble, self.manifest.inference
        accepted = find_accepted(cells.logits, len(cells), settings)
        member_scores = _scatter(self._sum_members(ensemble, cells.features[accepted]), accepted)
        scores = add_networks(member_scores, cells.logits, ensemble.network_weights, settings)
        return ensemble.slope * scores + ensemble.intercept

    def count(
        self, scan: Scan, hotspot_mm2: float = WINDOW_MM2, threshold: float | None = None
    ) -> tuple[Detections, Basis]:
        """Turns a scan's judged cells into a result, and what a recount of it would need."""
        threshold = self.manifest.threshold if threshold is None else threshold
        return count_scan(scan, self.manifest, self.model_id, hotspot_mm2, threshold)

    def list_candidates(self, scan: Scan) -> Segmentation:
        """Turns a scan's proposed cells into a result, with the segmenter's probabilities."""
        cells = replace(scan.cells, probabilities=sigmoid(scan.cells.logits["segmenter"]))
        candidates = results.list_detections(cells, scan.mpp, self.manifest)
        mask = results.draw_mask(candidates, scan)
        return Segmentation(candidates=candidates, mask=mask, mpp=scan.mpp, model=self.model_id)

    def list_classes(self, cells: Cells) -> list[Classification]:
        """Turns judged cells into a result each."""
        name = " or ".join(self.manifest.positive)
        threshold = self.manifest.threshold
        columns = cells.probabilities.tolist(), results.list_heads(cells, self.manifest)
        return [
            Classification(
                label=name if probability >= threshold else f"not {name}",
                positive=probability >= threshold,
                probability=round(probability, 4),
                model=self.model_id,
                **heads,
            )
            for probability, heads in zip(*columns, strict=True)
        ]

    @cached_property
    def _scorers(self) -> dict[str, Scorer]:
        members, read = self.manifest.members, self.bundle.read
        return {m.file: load_scorer(m.kind, read(m.file), threads=1) for m in members}

    def _sum_members(self, ensemble: Ensemble, features: np.ndarray) -> np.ndarray:
        scores = np.zeros(len(features))
        if len(features):
            for member in ensemble.members:
                logits = self._scorers[member.file](select_columns(features, member.columns))
                scores += member.weight * logits
        return scores

    def _score_head(self, head: Head, cells: Cells) -> np.ndarray:
        log_odds = []
        for ensemble in head.ensembles:
            scores = self._sum_members(ensemble, cells.features)
            scores += sum(w * cells.logits[name] for name, w in ensemble.network_weights.items())
            log_odds.append(ensemble.slope * scores + ensemble.intercept)
        return combine_classes(log_odds)


def add_networks(
    member_scores: np.ndarray,
    logits: Mapping[str, np.ndarray],
    weights: Mapping[str, float],
    settings: InferenceSettings,
) -> np.ndarray:
    """Adds the networks' weighted logits to the members' score. Each catches what others miss."""
    accepted = find_accepted(logits, len(member_scores), settings)
    scores = np.where(accepted, member_scores, settings.rejected_score)
    return scores + sum(weight * logits[name] for name, weight in weights.items())


def combine_classes(log_odds: Sequence[np.ndarray]) -> np.ndarray:
    """Turns a head's log odds, one for each ensemble, into probabilities (cells, classes)."""
    if len(log_odds) == 1:
        log_odds = [-log_odds[0], log_odds[0]]
    probabilities = sigmoid(np.stack(log_odds, axis=1))
    return np.asarray(probabilities / probabilities.sum(axis=1, keepdims=True))


def _scatter(rows: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Puts `rows` where `mask` is true, and NaN elsewhere."""
    result = np.full((len(mask), *rows.shape[1:]), np.nan, rows.dtype)
    result[mask] = rows
    return result


def settle_mpp(source: ImageSource, mpp: float | None) -> float | None:
    """Returns the given resolution, or else that of the dataset.yaml above a file."""
    path = locate(source)
    return find_nearest_mpp(path.parent) if mpp is None and path else mpp


def read_region(file: str | Path | None, raster: Raster, classes: Sequence[str]) -> Any:
    """Returns a region of interest as a shape in micrometres, or None without a file."""
    if file is None:
        if classes:
            raise UsageError("--roi-class names outlines of a region's file. Give that as --roi.")
        return None
    from mitoray.io.roi import read_roi

    return read_roi(reach_path(file), raster, [classes] if isinstance(classes, str) else classes)


def read_patch(source: ImageSource, mpp: float | None, name: object = None) -> Image:
    """Reads a patch, and refuses a field before it is decoded."""
    with open_raster(source, mpp, name) as raster:
        check_patch_size(raster.bounds_um[1], name_of(source, name))
        return raster.cut(raster.bounds_px)


def load(
    model: str | Path, device: str | None = None, *, atypical: str | Path | None = None
) -> Pipeline:
    """Opens a model. That needs no network, and runs no pickle.

    Args:
        model: "pretrained", or a bundle or a run folder, as a path or a URI.
        device: "cpu" or "cuda". By default, a GPU is used if it works.
        atypical: A model of atypical patches, to take the place of that head.

    Raises:
        MitorayError: There is no whole model there, or the device cannot be used.
    """
    return Pipeline(open_model(model, atypical), choose_device(device)).open()
