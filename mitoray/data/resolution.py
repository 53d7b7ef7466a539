"""Settles an image's micrometres per pixel. They are never guessed."""

import math
from dataclasses import dataclass

from mitoray.common.errors import MitorayError, UsageError

FINEST_MPP, COARSEST_MPP = 0.05, 1.1
UM_PER_INCH = 25_400
PRINTING_DPI = 4800
"""A resolution tag up to this is a screen's or a printer's, and says nothing of the tissue."""

SQUARE, AGREEING = 1.05, 1.1
_REMEDY = "Give micrometres per pixel as mpp (--mpp 0.25)"


@dataclass(frozen=True)
class Stated:
    """What a file says of its pixels. `as_dpi` is for the tags that every image tool fills in."""

    x_mpp: float
    y_mpp: float
    as_dpi: bool = False

    @property
    def mpp(self) -> float:
        return float(f"{math.sqrt(self.x_mpp * self.y_mpp):.6g}")

    @property
    def meaningful(self) -> bool:
        return not self.as_dpi or UM_PER_INCH / self.mpp > PRINTING_DPI * 1.001


class FolderMpp(float):
    """A resolution from dataset.yaml. Unlike `--mpp`, it may not contradict a file's own."""


def stated(x_mpp: float, y_mpp: float, as_dpi: bool = False) -> Stated | None:
    usable = all(1e-9 < value < 1e9 for value in (x_mpp, y_mpp))
    return Stated(x_mpp, y_mpp, as_dpi) if usable else None


def check_mpp(mpp: float, name: object) -> float:
    if not FINEST_MPP <= mpp <= COARSEST_MPP:
        raise UsageError(
            f"{name}: {mpp:g} µm per pixel is outside {FINEST_MPP} to {COARSEST_MPP}, where mitoses"
            " can be seen. Give micrometres per pixel: about 0.25 at 40x and 0.5 at 20x."
        )
    return float(mpp)


def contradicts(own: Stated | None, mpp: float) -> bool:
    return bool(own and own.meaningful and not 1 / AGREEING <= own.mpp / mpp <= AGREEING)


def settle_mpp(given: float | None, own: Stated | None, name: object) -> float:
    if given is not None:
        mpp = check_mpp(given, name)
        if own and isinstance(given, FolderMpp) and contradicts(own, mpp):
            raise UsageError(
                f"{name}: states {own.mpp:g} µm per pixel, but dataset.yaml says {mpp:g}."
                " Remove 'mpp' there to trust the file, or overrule both with --mpp."
            )
        return mpp
    if own is None or not own.meaningful:
        cause = f" (its {UM_PER_INCH / own.mpp:.0f} dpi is a print setting)" if own else ""
        raise UsageError(
            f"{name}: the resolution is unknown{cause}. {_REMEDY}, or write 'mpp: 0.25' in the"
            " folder's dataset.yaml."
        )
    if not 1 / SQUARE <= own.x_mpp / own.y_mpp <= SQUARE:
        raise MitorayError(
            f"{name}: its pixels are not square ({own.x_mpp:g} by {own.y_mpp:g} µm). Export it"
            " with square pixels or, if the file is wrong, overrule it with --mpp."
        )
    if not FINEST_MPP <= own.mpp <= COARSEST_MPP:
        fault = "coarse to show a mitosis" if own.mpp > COARSEST_MPP else "fine to be a scan"
        raise MitorayError(
            f"{name}: at {own.mpp:.3g} µm per pixel it is too {fault}. Use a scan at 20x or 40x"
            " or, if the file is wrong, overrule it with --mpp."
        )
    return own.mpp
