"""`classify`."""

from functools import partial
from pathlib import Path

from mitoray.api.batches import Batch, list_inputs
from mitoray.common.device import announce_device
from mitoray.common.errors import MitorayError
from mitoray.common.progress import bar
from mitoray.common.storage import Paths
from mitoray.common.threads import chunks, in_threads
from mitoray.pipeline.pipeline import PATCHES_AT_ONCE, Pipeline, load, read_patch
from mitoray.pipeline.results import Classification


def classify(
    model: str | Path, patches: Paths, *, mpp: float | None = None, device: str | None = None
) -> Batch[Classification]:
    """Judges the cell in the middle of each patch."""
    inputs, batch = list_inputs(patches, mpp), Batch[Classification]()
    pipeline = load(model, device)
    announce_device(pipeline.device)
    groups = chunks(list(inputs.items()), PATCHES_AT_ONCE)
    with bar("Classifying", len(inputs)) as progress:
        for results, errors in in_threads(partial(_classified, pipeline), groups, pipeline.device):
            batch.results |= results
            for path, error in errors.items():
                batch.fail(path, error)
            progress.update(len(results) + len(errors))
    return batch


def _classified(
    pipeline: Pipeline, group: list[tuple[Path, float | None]]
) -> tuple[dict[Path, Classification], dict[Path, MitorayError]]:
    images, errors = {}, {}
    for path, mpp in group:
        try:
            images[path] = read_patch(path, mpp)
        except MitorayError as error:
            errors[path] = error
    if not images:
        return {}, errors
    cells = pipeline.judge(pipeline.centres(list(images.values())))
    return dict(zip(images, pipeline.classifications(cells), strict=True)), errors
