"""Each segmenter with each classifier: on training cases held out, then on the test cases.

The first table chooses the default. The second only reports.
"""

import shutil
from pathlib import Path

from harness import Row, arguments, divide, linked, midesec, print_table, remembered
from training import default_run

import mitoray
from mitoray.data.discovery import read_folders
from mitoray.data.splits import split

SEGMENTERS = {"lean": 32, "unet": 48, "pspnet": 48}
CLASSIFIERS = ("xgboost", "dbn", "ensemble")


def table(name: str, training: Path, test: Path, work: Path, searcher: str) -> None:
    """A segmenter's classifiers share a run, and so its cached features and trials."""

    def measure(segmenter: str, classifier: str) -> Row:
        run = work / f"{name}-{segmenter}"
        settings = {"segmenter.name": segmenter, "classifier.name": classifier}
        settings["segmenter.channels"] = SEGMENTERS[segmenter]
        quality = mitoray.train(
            training, test=test, out=run, set=settings, searcher=searcher
        ).quality
        return quality.model_dump()

    measures = ("f1", "precision", "recall", "average_precision", "segmenter_f1")
    rows = []
    for segmenter in SEGMENTERS:
        for classifier in CLASSIFIERS:
            path = work / f"{name}-{segmenter}-{classifier}.json"
            scores = remembered(path, lambda s=segmenter, c=classifier: measure(s, c))
            rows.append([segmenter, classifier, *(scores[key] for key in measures)])
    header = ["Segmenter", "Classifier", "F1", "Precision", "Recall", "AP", "Segmenter alone, F1"]
    print_table(header, rows)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", choices=("held-out", "test"))
    args = parser.parse_args()
    source, test = midesec(args.data, args.work)
    if args.only != "test":
        data = read_folders(source, None)
        held = split(data.samples, 2, seed=0).groups[-1]
        print(f"Held out: {', '.join(sorted(held))}\n")
        outside, inside = divide(data.samples, held)
        rest = linked(outside, source, args.work / "data/rest")
        spared = linked(inside, source, args.work / "data/held")
        table("held-out", rest, spared, args.work, "none")
    if args.only != "held-out":
        default_run(args.data, args.work, seed=0)
        if not (args.work / "test-lean").exists():
            shutil.copytree(args.work / "default-0", args.work / "test-lean")
        table("test", source, test, args.work, "ahba")


if __name__ == "__main__":
    main()
