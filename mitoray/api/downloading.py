"""`download`: a public data set, laid out for `train`."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx
from pydantic import BaseModel

from mitoray.data import midogpp
from mitoray.data.midogpp import Entry, Labels
from mitoray.errors import MitorayError, UsageError
from mitoray.io.fetching import fetch, open_client
from mitoray.io.file_kinds import is_image
from mitoray.io.folder_settings import SETTINGS_NAMES
from mitoray.io.folders import CASES_NAME, find_files
from mitoray.io.images import StatedResolution, contradicts
from mitoray.io.placing import is_same_size
from mitoray.io.reading import FIELD, open_raster
from mitoray.progress import log, show_progress
from mitoray.storage import (
    StoredPath,
    as_path,
    is_remote,
    lock_folder,
    require_space,
    write_atomically,
)

FAILURES_IN_A_ROW = 3
"""After so many, the fault is taken to be the server's or the network's, and not one file's."""

_REPEAT = "Check the connection or give --mirror, and repeat the command: finished work is kept."


class Download(BaseModel, frozen=True):
    """A data set on disk. Of its `images`, this call `fetched` some, and found the others there."""

    train: StoredPath
    test: StoredPath
    images: int
    fetched: int
    credit: str
    command: str


def download(
    name: str, folder: str | Path, *, tumour: str | Sequence[str] = (), mirror: str | None = None
) -> Download:
    """Fetches a public data set into `train/` and `test/`. Repeat the call to resume.

    No file that is already there is replaced.

    Args:
        name: The set: "midogpp".
        folder: A folder on a disk.
        tumour: Take only the tumour types that contain one of these words.
        mirror: Another server, which has each file at `mirror/ID` by its id on figshare.

    Raises:
        MitorayError: The disk is too small, or a file cannot be fetched or fails its checks.
    """
    if name.casefold() not in ("midogpp", "midog++"):
        raise UsageError(f"{name}: is no data set that mitoray can download. Give 'midogpp'.")
    server = _check_server(mirror or midogpp.SERVER)
    entries = midogpp.list_entries([tumour] if isinstance(tumour, str) else tumour)
    root = _check_folder(as_path(folder))
    missing = sum(not (root / entry.place).exists() for entry in entries)
    require_space(
        root,
        missing * midogpp.MEAN_IMAGE_BYTES,
        "Or give a folder on another disk, or take a part with --tumour.",
        work="the download",
    )
    with lock_folder(root), open_client() as client:
        labels = _fetch_labels(client, server, root, entries)
        for split in midogpp.SPLITS:
            _write_if_absent(root / split / CASES_NAME, midogpp.format_cases(split))
        flags = _settle_resolution(root, _fetch_images(client, server, root, labels))
    train, test = (root / split for split in midogpp.SPLITS)
    words = ["mitoray", "train", str(train), "--test", str(test), "--out", "run", *flags]
    return Download(
        train=train,
        test=test,
        images=len(entries),
        fetched=missing,
        credit=midogpp.CREDIT,
        command=shlex.join(words),
    )


def _check_server(address: str) -> str:
    with suppress(httpx.InvalidURL):
        url = httpx.URL(address)
        if url.scheme in ("http", "https") and url.host:
            return address.rstrip("/")
    raise UsageError(f"--mirror {address}: is no web address. Give one that starts with https://.")


def _check_folder(root: Path) -> Path:
    """Refuses a place that is no local folder, or in which the set would mix with other images."""
    if is_remote(root) or root.is_file():
        raise UsageError(f"{root}: is no folder on a disk. Download into one.")
    own = {root / entry.place for entry in midogpp.list_entries()}
    for split in filter(Path.is_dir, (root / split for split in midogpp.SPLITS)):
        for image in filter(is_image, find_files(split)):
            if image not in own:
                raise UsageError(
                    f"{image}: is not one of this download's images, and would be taken for one."
                    " Move it away, or download into a new folder."
                )
    return root


def _write_if_absent(path: Path, text: str) -> None:
    if not path.exists():
        write_atomically(path, text)


def _fetch_labels(
    client: httpx.Client, server: str, root: Path, entries: Sequence[Entry]
) -> dict[Entry, Labels]:
    path, read = root / midogpp.LABELS_NAME, partial(midogpp.read_labels, entries=entries)
    if not path.exists():
        try:
            fetch(client, f"{server}/{midogpp.LABELS_ID}", path, read)
        except MitorayError as error:
            raise MitorayError(f"{error} {_REPEAT}") from None
    try:
        return read(path)
    except MitorayError as error:
        raise _in_the_way(error) from None


def _fetch_images(
    client: httpx.Client, server: str, root: Path, labels: Mapping[Entry, Labels]
) -> dict[Entry, StatedResolution | None]:
    """Fetches the missing images, past single failures. Returns the resolution that each states."""
    stated = {}
    failures: list[MitorayError] = []
    in_a_row = 0
    for entry, own in show_progress("Downloading", len(labels), labels.items()):
        image = root / entry.place
        try:
            if not image.exists():
                check = partial(_check_image, labels=own, decode=True)
                fetch(client, f"{server}/{entry.figshare_id}", image, check)
        except MitorayError as error:
            log.warning(f"Left out {entry.file}. {error}")
            failures.append(error)
            if (in_a_row := in_a_row + 1) == FAILURES_IN_A_ROW:
                break
            continue
        in_a_row = 0
        try:
            stated[entry] = _check_image(image, own, decode=False)
        except MitorayError as error:
            raise _in_the_way(error) from None
        _write_if_absent(image.with_suffix(".json"), own.text)
    if failures:
        _settle_resolution(root, stated)  # what has arrived can be trained on
        missing = sum(not (root / entry.place).exists() for entry in labels)
        raise MitorayError(
            f"{root}: lacks {missing} of {len(labels)} images. {failures[0]} {_REPEAT}"
        )
    return stated


def _in_the_way(error: MitorayError) -> MitorayError:
    return MitorayError(f"{error} To have it downloaded, move it away and repeat the command.")


def _check_image(path: Path, labels: Labels, decode: bool) -> StatedResolution | None:
    """Checks that an image opens and has its labels' size. Returns the resolution it states."""
    with open_raster(path, midogpp.MPP, limit=FIELD) as raster:
        if not is_same_size(raster.size_px, labels.size_px):
            raise MitorayError(
                f"{path}: has {raster.size_px} px, but was labelled at {labels.size_px}."
            )
        if decode:
            raster.cut(raster.bounds_px)
        return raster.pyramid.stated


def _settle_resolution(root: Path, stated: Mapping[Entry, StatedResolution | None]) -> list[str]:
    """Gives a split one resolution if its files lack their own. Returns the flags `train` needs."""
    silent = [entry for entry, own in stated.items() if not (own and own.meaningful)]
    wrong = [entry for entry, own in stated.items() if contradicts(own, midogpp.MPP)]
    for split in {entry.split for entry in silent}:
        _write_if_absent(root / split / SETTINGS_NAMES[0], f"mpp: {midogpp.MPP}\n")
    if unusable := silent + wrong:
        log.warning(
            f"{root}: {len(unusable)} images, such as {unusable[0].file}, state no likely"
            f" resolution. {midogpp.MPP} µm per pixel stands in: it is within 6% for every scanner."
        )
    return ["--mpp", str(midogpp.MPP)] if wrong else []
