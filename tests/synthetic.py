"""Generated tissue with known mitoses. It is no model of a tumour."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image as Pillow

from mitoray.data.transforms import restain
from mitoray.geometry import suppress_non_maxima
from mitoray.storage import write_atomically

MPP = 0.25
_STROMA, _NUCLEUS, _CHROMATIN = (232, 172, 206), (140, 98, 172), (62, 30, 104)


def draw_field(
    rng: np.random.Generator, side_px: int, mitoses: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draws RGB pixels. Also returns the centres, in pixels, of the mitoses and look-alikes."""

    def noise(grain_px: float) -> np.ndarray:
        white = rng.standard_normal((side_px, side_px), np.float32)
        return np.asarray(cv2.GaussianBlur(white, (0, 0), grain_px)[..., None] * grain_px * 3.5)

    canvas = np.clip(_STROMA + noise(9) * (6, 16, 11), 0, 255).astype(np.uint8)
    spots = rng.uniform(20, side_px - 20, (side_px**2 // 900, 2))
    centres = spots[suppress_non_maxima(spots, rng.random(len(spots)), 46)].round().astype(int)
    lookalikes = mitoses + 2
    for index, (x, y) in enumerate(centres.tolist()):
        if index < mitoses:
            _draw_mitosis(canvas, x, y, rng)
        elif index < mitoses + lookalikes:  # dark but smooth, like a lymphocyte
            _draw_blob(canvas, x, y, rng.uniform(8, 13, 2), _CHROMATIN, rng)
        else:
            _draw_blob(canvas, x, y, rng.uniform(11, 20, 2), _NUCLEUS, rng)
            _draw_blob(canvas, x + 2, y - 3, rng.uniform(2, 4, 2), _CHROMATIN, rng)
    pixels = cv2.GaussianBlur(canvas + noise(1.2) * 9, (0, 0), 0.9).clip(0, 255).astype(np.uint8)
    return pixels, centres[:mitoses], centres[mitoses : mitoses + lookalikes]


def _draw_blob(
    canvas: np.ndarray,
    x: float,
    y: float,
    radii: Sequence[float] | np.ndarray,
    colour: Sequence[int],
    rng: np.random.Generator,
) -> None:
    shade = (np.array(colour) + rng.normal(0, 9)).tolist()
    box = (x, y), (2 * float(radii[0]), 2 * float(radii[1])), rng.uniform(0, 180)
    cv2.ellipse(canvas, box, shade, -1, cv2.LINE_AA)


def _draw_mitosis(canvas: np.ndarray, x: int, y: int, rng: np.random.Generator) -> None:
    """Draws a ragged plate of chromosomes in pale cytoplasm."""
    _draw_blob(canvas, x, y, rng.uniform(17, 22, 2), (226, 184, 216), rng)
    plate = np.exp(1j * rng.uniform(0, np.pi))
    for _ in range(rng.integers(14, 24)):
        offset = plate * complex(rng.uniform(-12, 12), rng.normal(0, 3))
        _draw_blob(canvas, x + offset.real, y + offset.imag, (1.6, 6), _CHROMATIN, rng)


def write_fields(folder: Path, cases: Sequence[int], fields: int, side_px: int = 512) -> None:
    """Writes a subfolder of fields for each case, whose number seeds its tissue and staining."""
    write_atomically(folder / "dataset.yaml", f"mpp: {MPP}\n")
    for case in cases:
        rng = np.random.default_rng(case)
        for index in range(fields):
            pixels, mitoses, lookalikes = draw_field(rng, side_px, int(rng.integers(1, 5)))
            path = folder / f"case{case:02}" / f"case{case:02}_{index}.png"
            rows = [f"{x},{y},mitosis\n" for x, y in mitoses]
            rows += [f"{x},{y},look-alike\n" for x, y in lookalikes]
            write_atomically(path.with_suffix(".csv"), "x,y,label\n" + "".join(rows))
            Pillow.fromarray(restain(pixels, np.random.default_rng(case), 0.5)).save(path)
