"""The search of one image, as `detect` and the service's jobs both run it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mitoray.device import require_gpu
from mitoray.errors import MitorayError
from mitoray.inference.overview import draw_overview
from mitoray.inference.pipeline import Pipeline, read_region
from mitoray.inference.results import WINDOW_MM2, Findings, list_rejected
from mitoray.inference.scanning import Watcher, watch_in_terminal
from mitoray.io.reading import open_raster
from mitoray.storage import WHOLLY_FINGERPRINTED_BYTES, compute_key, digest_file


@dataclass(frozen=True)
class Task:
    path: Path
    mpp: float | None
    roi: Path | None = None


@dataclass
class Search:
    """Searches images. Whatever goes wrong with one file is returned, not raised."""

    pipeline: Pipeline
    hotspot_mm2: float = WINDOW_MM2
    threshold: float | None = None
    roi_classes: Sequence[str] = ()

    def compute_key(self, task: Task, fingerprint: str) -> str:
        """Returns a hash of all that an image's result depends on."""
        stat = task.path.stat()
        changed_at = stat.st_mtime if stat.st_size > WHOLLY_FINGERPRINTED_BYTES else None
        settings = self.hotspot_mm2, self.threshold, self.pipeline.model_id, list(self.roi_classes)
        region = task.roi and digest_file(task.roi)
        return compute_key(fingerprint, changed_at, task.mpp, region, settings)

    def __call__(self, task: Task, watch: Watcher | None = None) -> Findings | MitorayError:
        self.pipeline.open()
        try:
            return self._search(task, watch)
        except MitorayError as error:
            return error
        except Exception as error:
            if self.pipeline.device == "cuda":
                require_gpu(f"{task.path} was being searched on a GPU")
            return _cannot_search(task, f"{type(error).__name__}: {error}")

    def _search(self, task: Task, watch: Watcher | None) -> Findings:
        with open_raster(task.path, task.mpp) as raster:
            region = read_region(task.roi, raster, self.roi_classes)
            scan = self.pipeline.scan(raster, region, watch or watch_in_terminal(task.path.name))
            result, basis = self.pipeline.count(scan, self.hotspot_mm2, self.threshold)
            rejected = list_rejected(scan, result.threshold)
            overview = None
            if raster.pyramid.is_slide or result.hotspot or result.exclusions:
                overview = draw_overview(raster, scan.thumbnail, result, rejected, task.path.name)
            return Findings(result, rejected, overview, basis.pack())


def _cannot_search(task: Task, cause: str) -> MitorayError:
    return MitorayError(
        f"{task.path}: could not be searched ({cause}). It may be damaged, or need more memory:"
        " export it again, or repeat the command on a larger machine."
    )


def blame_for_deaths(task: Task, cause: str) -> MitorayError:
    return _cannot_search(task, f"it killed every worker that tried: {cause}")
