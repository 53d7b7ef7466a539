"""Whether tissue is fit to be judged: its focus, staining, ink, folds and scale.

All is measured on the tissue's own pixels, and most on the red channel, which shows the nuclei.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import cv2
import numpy as np
from pydantic import BaseModel

from mitoray.data.transforms import DENSITY
from mitoray.io.images import Image

FOCUS_CELL_UM = 32
FOLD_PX = 13
"""At 1 µm per pixel. Crowded nuclei leave a bright gap in so wide a square; a fold does not."""

DARKEST = 0.999
"""About one nucleus of a surveyed window. A lower quantile would take sparse tissue for pale."""

OVERSAMPLED_MPP = 0.18
"""In a finer scan, light leaves no detail at the scale of a pixel."""


class Fault(IntEnum):
    """Why a place is left out."""

    NONE = 0
    BLUR = 1
    FOLD = 2
    INK = 3

    @property
    def title(self) -> str:
        return ("", "out of focus", "folded or too thick", "inked")[self]


class Survey(BaseModel, frozen=True):
    """What a few places tell of a whole image. A measure is None where they hold no tissue.

    `darkness` is the optical density of the darkest nuclei in a typical place. `coarseness` is the
    logarithm of the contrast of structures of about 16 µm over those of 4 µm, so it rises with the
    size of nuclei.
    `pixel_detail` compares a very fine scan's contrast at one pixel with that at two.
    """

    glass: tuple[float, float, float] = (255, 255, 255)
    darkness: float | None = None
    coarseness: float | None = None
    pixel_detail: float | None = None


class Condition(BaseModel, frozen=True):
    """The state of one image's tissue. `sharpness` and `thickness` are those of its worst tenth."""

    mpp: float
    tissue_mm2: float
    excluded_mm2: dict[Fault, float]
    survey: Survey
    sharpness: float | None
    thickness: float | None

    @property
    def enlargement(self) -> float | None:
        """Rises when structures are both large and soft, as those of a magnified image are."""
        if self.survey.coarseness is None or self.sharpness is None:
            return None
        return self.survey.coarseness - self.sharpness


class QualityLimits(BaseModel, frozen=True):
    """What a model can judge. The defaults were measured with `pretrained`."""

    least_sharpness: float = -0.8
    most_thickness: float = 0.4
    full_darkness: float = 1.15  # paler staining is strengthened up to this,
    least_darkness: float = 0.55  # unless it is paler than this
    coarsest_mpp: float = 0.56
    least_coarseness: float = -1.2
    most_pixel_detail: float = -0.77
    most_enlargement: float = 0.4
    most_excluded_share: float = 0.2

    def without_exclusion(self) -> Self:
        return self.model_copy(update={"least_sharpness": -99.0, "most_thickness": 99.0})

    def admit(self, conditions: Sequence[Condition]) -> Self:
        """Returns limits wide enough for nearly all of the images on which a model is fitted."""

        def widen(limit: float, values: Sequence[float | None], margin: float) -> float:
            known = [value for value in values if value is not None]
            if not known:
                return limit
            needed = float(np.quantile(known, 0.95 if margin > 0 else 0.05)) + margin
            return round(max(limit, needed) if margin > 0 else min(limit, needed), 3)

        surveys = [own.survey for own in conditions]
        coarseness = [own.coarseness for own in surveys]
        enlargement = [own.enlargement for own in conditions]
        detail = [own.pixel_detail for own in surveys]
        limits = {
            "least_sharpness": widen(self.least_sharpness, [c.sharpness for c in conditions], -0.1),
            "most_thickness": widen(self.most_thickness, [c.thickness for c in conditions], 0.1),
            "least_darkness": widen(self.least_darkness, [s.darkness for s in surveys], -0.05),
            "coarsest_mpp": widen(self.coarsest_mpp, [c.mpp for c in conditions], 0.05),
            "least_coarseness": widen(self.least_coarseness, coarseness, -0.15),
            "most_enlargement": widen(self.most_enlargement, enlargement, 0.15),
            "most_pixel_detail": widen(self.most_pixel_detail, detail, 0.1),
        }
        return self.model_copy(update=limits)


def survey_windows(windows: Sequence[tuple[Image, np.ndarray]]) -> Survey:
    """Measures windows of an image, each with a coarser mask of what is stained."""
    darkest, contrasts, details, brightest = [], [], [], []
    for image, stained in windows:
        pixels = image.at(1.0).pixels
        if min(pixels.shape[:2]) < 32:
            continue
        brightest.append(cv2.blur(pixels, (3, 3)).max(axis=(0, 1)))
        density = _measure_density(pixels)
        energies = [_shrink(own, stained.shape) for own in _measure_energies(density, 5)]
        is_coloured, _ = _find_ink_colours(_shrink(pixels, stained.shape))
        inner = _erode(stained & ~is_coloured)
        if inner.any():
            darkest.append(np.quantile(density[_enlarge(inner, density.shape)], DARKEST))
            contrasts.append([own[inner].sum() for own in energies])
            details += _measure_pixel_detail(image, inner)
    if not darkest:
        return Survey()
    glass = np.max(brightest, axis=0).clip(235)  # without any glass, it is taken for this
    totals = np.sum(contrasts, axis=0) + 1e-9
    return Survey(
        glass=glass.tolist(),
        darkness=float(np.median(darkest) - DENSITY[glass[0]]),
        coarseness=float(np.log(totals[4] / totals[2]) / 2),
        pixel_detail=float(np.median(details)) if details else None,
    )


def _measure_pixel_detail(image: Image, tissue: np.ndarray) -> list[float]:
    if image.mpp > OVERSAMPLED_MPP:
        return []
    density = _measure_density(image.at(OVERSAMPLED_MPP).pixels)
    fine, coarse = (_shrink(own, tissue.shape)[tissue] for own in _measure_energies(density, 2))
    return [float(np.log((fine.sum() + 1e-9) / (coarse.sum() + 1e-9)) / 2)]


def strengthen(image: Image, survey: Survey, limits: QualityLimits) -> Image:
    """Returns pale staining as it would be at full strength. Glass stays as it is."""
    if survey.darkness is None or survey.darkness >= limits.full_darkness:
        return image
    gain = limits.full_darkness / max(survey.darkness, limits.least_darkness)
    levels, glass = np.arange(256.0)[:, None], np.array(survey.glass)
    table = np.where(levels < glass, glass * (levels / glass) ** gain, levels)
    return Image(cv2.LUT(image.pixels, table.round().astype(np.uint8)[None]), image.mpp)


@dataclass(frozen=True)
class QualityMap:
    """A `Fault` and the measures behind it, for each cell of a tile's tissue mask."""

    faults: np.ndarray
    sharpness: np.ndarray
    thickness: np.ndarray


def map_quality(
    tile: Image, picture: np.ndarray, tissue: np.ndarray, limits: QualityLimits
) -> QualityMap:
    """Judges a tile, of which `picture` is a small copy with a pixel for each cell of `tissue`."""
    density = _measure_density(tile.at(1.0).pixels)
    energies = [_shrink(own, tissue.shape) for own in _measure_energies(density, 3)]
    ink = _find_ink(picture, energies[1])
    stained = tissue & ~ink
    cells = [max(1, round(side_um / FOCUS_CELL_UM)) for side_um in tile.size_um[::-1].tolist()]
    sharpness = _enlarge(_measure_sharpness(energies, stained, cells), tissue.shape)
    floor = cv2.erode(cv2.blur(density, (3, 3)), np.ones((FOLD_PX, FOLD_PX), np.uint8))
    thickness = cv2.medianBlur(_shrink(floor, tissue.shape), 5)
    folded = stained & (thickness > limits.most_thickness)
    blurred = stained & (sharpness < limits.least_sharpness)
    faults = np.select((ink, folded, blurred), (Fault.INK, Fault.FOLD, Fault.BLUR)).astype(np.uint8)
    return QualityMap(faults, sharpness, thickness)


def _measure_sharpness(
    energies: Sequence[np.ndarray], tissue: np.ndarray, cells: Sequence[int]
) -> np.ndarray:
    """Returns the logarithm of fine contrast over coarser, as a median of neighbouring cells.

    It is the lesser of two such ratios, since in a strong blur noise lifts the finer one.
    """
    weights = tissue.astype(np.float32)
    fine, middle, coarse = (_shrink(own * weights, cells) + 1e-7 for own in energies)
    ratios = np.log(np.minimum(fine / middle, middle / coarse)) / 2
    is_known = _shrink(weights, cells) > 0.25
    ratios[~is_known] = np.median(ratios[is_known]) if is_known.any() else 0
    return np.asarray(cv2.medianBlur(ratios, 5))


def _find_ink(picture: np.ndarray, energy: np.ndarray) -> np.ndarray:
    """Finds blobs in colours that H&E lacks. Red must be flat too, or it is blood."""
    is_coloured, is_red = _find_ink_colours(picture)
    is_ink = is_coloured & (~is_red | (energy < 0.05**2))
    blobs = cv2.morphologyEx(is_ink.view(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    with_rims = cv2.dilate(blobs, None, iterations=3) & is_coloured
    return np.asarray(cv2.dilate(with_rims, None) > 0)


def _find_ink_colours(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pixels of any ink's colour, and those of them that blood could have."""
    red, green, blue = cv2.split(cv2.LUT(picture, DENSITY))
    is_blue_or_green = (red > 0.5) & (red > 1.2 * green)
    palest = np.minimum(red, blue)
    is_black = (palest > 0.8) & (palest > 0.75 * green) & (palest < green)  # padding has no tinge
    is_red = (green > 0.5) & (red < 0.25 * green) & (blue > 0.65 * green)
    return is_blue_or_green | is_black | is_red, is_red


def _measure_density(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(cv2.LUT(cv2.extractChannel(pixels, 0), DENSITY))


def _measure_energies(density: np.ndarray, levels: int) -> list[np.ndarray]:
    """Returns the squared Laplacian of the image, and of each halving of it."""
    energies = []
    for _ in range(levels):
        energies.append(np.square(cv2.Laplacian(density, -1)))
        height, width = np.maximum(1, np.array(density.shape) // 2).tolist()
        # An odd row would make the halving inexact, which blurs.
        density = _shrink(density[: 2 * height, : 2 * width], (height, width))
    return energies


def _shrink(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return np.asarray(cv2.resize(values, (shape[1], shape[0]), interpolation=cv2.INTER_AREA))


def _enlarge(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    rows, columns = (np.arange(n) * own // n for n, own in zip(shape, values.shape, strict=True))
    return np.asarray(values[np.ix_(rows, columns)])


def _erode(mask: np.ndarray) -> np.ndarray:
    return np.asarray(cv2.erode(mask.view(np.uint8), None) > 0)


def list_doubts(condition: Condition, limits: QualityLimits) -> list[str]:
    """Returns each reason for which the image's count cannot be trusted, with its remedy."""
    survey, doubts = condition.survey, []
    if condition.mpp > limits.coarsest_mpp:
        doubts.append(
            f"At {condition.mpp:g} µm per pixel, the scan is too coarse for this model."
            " Scan at 20x or 40x."
        )
    if survey.darkness is not None and survey.darkness < limits.least_darkness:
        doubts.append("The staining is too pale to be corrected. Stain a new section.")
    lost = {fault: condition.excluded_mm2.get(fault, 0) for fault in (Fault.BLUR, Fault.FOLD)}
    share = sum(lost.values()) / max(1e-9, sum(lost.values()) + condition.tissue_mm2)
    if share > limits.most_excluded_share:
        fault = max(lost, key=lost.__getitem__)
        remedy = "Scan it again" if fault is Fault.BLUR else "Cut a new section"
        doubts.append(
            f"{share:.0%} of the tissue is {fault.title}. {remedy}, or count only a better part."
        )
    elif size := describe_wrong_size(condition, limits):
        doubts.append(
            f"At {condition.mpp:g} µm per pixel, the nuclei look {size}. Check the resolution"
            " that was used; if it is right, calibrate the model on some such fields."
        )
    return doubts


def describe_wrong_size(condition: Condition, limits: QualityLimits) -> str | None:
    """Says how the tissue's structures do not fit the stated resolution, if they do not."""
    survey = condition.survey
    if survey.coarseness is not None and survey.coarseness < limits.least_coarseness:
        return "too small"
    if survey.pixel_detail is not None and survey.pixel_detail > limits.most_pixel_detail:
        return "too small, with finer detail than light can show"
    if condition.enlargement is not None and condition.enlargement > limits.most_enlargement:
        return "too large, or out of focus"
    return None


def describe_exclusions(condition: Condition) -> list[str]:
    """Returns a note on what was left out, if that is over a hundredth of the tissue."""
    least = condition.tissue_mm2 / 100
    areas = {fault: area for fault, area in condition.excluded_mm2.items() if area > least}
    parts = [f"{area:.2g} mm² {fault.title}" for fault, area in areas.items()]
    return [f"Left out: {', '.join(parts)}."] if parts else []
