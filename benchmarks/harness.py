"""What the benchmarks share: arguments, results that survive an interruption, timing, tables."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from mitoray.data.discovery import read_folders
from mitoray.data.samples import Sample
from mitoray.storage import write_atomically

Row = dict[str, Any]


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="holds midesec/, midog094/ and amibr/")
    parser.add_argument("--work", type=Path, default=Path("benchmark-runs"))
    return parser


def remembered(path: Path, measure: Callable[[], Row]) -> Row:
    """Measures once. A repeated command goes on from the first row that is missing."""
    if not path.exists():
        write_atomically(path, json.dumps(measure(), indent=1))
    return json.loads(path.read_bytes())


def timed(*words: object, measures: Sequence[str] = ("rss",)) -> Row:
    return timed_python("-m", "mitoray", *words, measures=measures)


def timed_python(*words: object, measures: Sequence[str] = ("rss",)) -> Row:
    """Runs a command: its seconds, and the peak GiB of each measure, summed over its processes.

    "rss" counts a shared page once for each process that uses it. "pss" counts it once, but takes
    long enough to read that it disturbs the time.
    """
    started, peaks = time.monotonic(), dict.fromkeys(measures, 0.0)
    read = psutil.Process.memory_full_info if "pss" in measures else psutil.Process.memory_info
    process = psutil.Popen([sys.executable, *map(str, words)], stdout=sys.stderr)
    with ThreadPoolExecutor(1) as pool:
        ended = pool.submit(lambda: (process.wait(), time.monotonic())[1])
        while wait([ended], 0.25).not_done:
            with suppress(psutil.NoSuchProcess):
                family = list(map(read, [process, *process.children(recursive=True)]))
                for name, peak in peaks.items():
                    peaks[name] = max(peak, sum(getattr(own, name) for own in family) / 2**30)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, words)
    return {"seconds": ended.result() - started} | peaks


def fresh(folder: Path) -> Path:
    """A timed run must not find half of its work done."""
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def linked(samples: Iterable[Sample], source: Path, folder: Path) -> Path:
    """Some of the images of `source`, as a data folder of links."""
    write_atomically(fresh(folder) / "dataset.yaml", (source / "dataset.yaml").read_bytes())
    for sample in samples:
        for path in filter(
            Path.exists, (sample.path, *map(sample.path.with_suffix, (".xml", ".csv")))
        ):
            link = folder / path.relative_to(source)
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(path.resolve())
    return folder


def midesec(data: Path, work: Path) -> tuple[Path, Path]:
    """Returns that set's training fields (P0_) and its test fields (P00_), as two data folders."""
    source, folders = data / "midesec", (work / "data/P0", work / "data/P00")
    for folder in folders:
        if not folder.exists():
            samples = read_folders(source, None, decode=False).samples
            own = [sample for sample in samples if sample.path.name.startswith(f"{folder.name}_")]
            linked(own, source, folder.with_suffix(".draft")).rename(folder)
    return folders


def atypical_patches(data: Path, work: Path) -> tuple[list[Path], Path]:
    """Returns the open sets of atypical and normal patches, and TUPAC16's patches to test on."""
    source, folders = data / "amibr", (work / "data/MIDOG21", work / "data/TUPAC16")
    for folder in folders:
        if not folder.exists():
            samples = read_folders(source, None, decode=False).samples
            own = [sample for sample in samples if sample.path.name.startswith(folder.name)]
            linked(own, source, folder.with_suffix(".draft")).rename(folder)
    return [folders[0], data / "atnorm-md", data / "atnorm-br"], folders[1]


def divide(samples: Sequence[Sample], cases: Sequence[str]) -> tuple[list[Sample], list[Sample]]:
    """Returns the samples outside some cases, and those inside."""
    return [s for s in samples if s.case not in cases], [s for s in samples if s.case in cases]


def show_median(values: Sequence[float], form: str = ".3f") -> str:
    """Writes the median of the seeds' values, and then each of them."""
    return f"{median(values):{form}} ({', '.join(f'{value:{form}}' for value in values)})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, for docs/benchmarks.md."""
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |")
    print(flush=True)
