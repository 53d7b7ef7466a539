"""The papers' experiment on patches cut from midog094: presets, ablations and other backbones."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, stdev

import numpy as np
from harness import Row, arguments, fresh, linked, print_table, remembered
from PIL import Image as Pillow

import mitoray
from mitoray.cluster.connection import start_embedded_ray
from mitoray.data.discovery import read_folders
from mitoray.data.samples import Dataset, Sample
from mitoray.storage import write_atomically

SEARCHERS = {
    "default": ("ahba", "none"),
    "ahbatl": ("ahba", "none"),
    "mnsc": ("cboa", "boa-paper", "none"),
}
BACKBONES = (
    "resnet50.a1_in1k",
    "resnet18.a1_in1k",
    "resnext50_32x4d.a1h_in1k",
    "densenet201.tv_in1k",
    "inception_v3.tv_in1k",
    "vgg16.tv_in1k",
)
PROTOCOLS = ("60:40", "70:30")


def cut_patches(source: Path, folder: Path) -> Path:
    """Cuts a patch of 32 µm around every mark, into a class folder for each kind."""
    samples = read_folders(source, None).samples
    write_atomically(fresh(folder) / "dataset.yaml", "mpp: 0.25")
    for sample in samples:
        image = sample.read()
        for label, points_um in (
            ("mitosis", sample.positives_um),
            ("look-alike", sample.negatives_um),
        ):
            (folder / label).mkdir(exist_ok=True)
            for index, patch in enumerate(image.patches(points_um, 128, 0.25)):
                Pillow.fromarray(patch).save(folder / label / f"{sample.path.stem}-{index}.png")
    return folder


def splits(data: Dataset, protocol: str) -> Iterator[tuple[list[Sample], list[Sample]]]:
    """As in the papers: at random, unstratified, and here within one case."""
    count = len(data.samples) * int(protocol[:2]) // 100
    for seed in range(5):
        shuffled = [
            data.samples[i] for i in np.random.default_rng(seed).permutation(len(data.samples))
        ]
        yield shuffled[:count], shuffled[count:]


def scores(
    source: Path, work: Path, name: str, run: str, protocol: str, settings: Row
) -> list[Row]:
    def measure(training: list[Sample], test: list[Sample], first: bool) -> Row:
        folders = [
            linked(part, source, work / f"data/patches-{role}")
            for role, part in (("train", training), ("test", test))
        ]
        out = fresh(work / run) if first and run == name else work / run
        started = time.monotonic()
        quality = mitoray.train(folders[0], test=folders[1], out=out, set=settings).quality
        return quality.model_dump() | {"seconds": time.monotonic() - started}

    stem = f"{name}-{protocol[:2]}"
    return [
        remembered(work / f"{stem}-{i}.json", lambda s=split, i=i: measure(*s, first=i == 0))
        for i, split in enumerate(splits(read_folders(source, None), protocol))
    ]


def spread(runs: list[Row]) -> str:
    values = [run["balanced_accuracy"] for run in runs]
    return f"{mean(values):.3f} ± {stdev(values):.3f}"


def presets(source: Path, work: Path, mnsc_backbone: str) -> Iterator[list[str]]:
    for preset, searchers in SEARCHERS.items():
        for searcher in searchers:
            settings = {"preset": preset, "search.name": searcher}
            if preset == "mnsc":
                settings["backbone.name"] = mnsc_backbone
            name = f"{preset}-{searcher}"
            cells = [spread(scores(source, work, name, preset, p, settings)) for p in PROTOCOLS]
            yield [preset, searcher, *cells]


def backbones(source: Path, work: Path) -> Iterator[list[object]]:
    untimed = {"backbone.name": "test_resnet", "backbone.weights": "random", "search.name": "none"}
    mitoray.train(source, out=fresh(work / "warm-up"), set=untimed)  # pays for the imports
    for name in BACKBONES:
        settings = {"backbone.name": name, "search.name": "none", "classifier.name": "xgboost"}
        runs = scores(source, work, name, name, "70:30", settings)
        yield [name, spread(runs), mean(run["auc"] for run in runs), round(runs[0]["seconds"])]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", choices=("presets", "backbones"))
    parser.add_argument("--mnsc-backbone", default="legacy_xception.tf_in1k")
    args = parser.parse_args()
    work = args.work / "papers"
    source = cut_patches(args.data / "midog094", work / "data/patches")
    if args.only != "backbones":
        with start_embedded_ray():
            rows = list(presets(source, work, args.mnsc_backbone))
        print_table(["Preset", "Searcher", *PROTOCOLS], rows)
    if args.only != "presets":
        header = ["Backbone", "Balanced accuracy", "AUC", "Seconds for the first split"]
        print_table(header, list(backbones(source, work)))


if __name__ == "__main__":
    main()
