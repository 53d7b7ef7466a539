"""Trains the networks of `pretrained` on the open sets, with `mitoray.train`.

python pretraining/train.py DATA MORE_TISSUE --out RUN. The model card describes both folders.
"""

import argparse
import logging
from pathlib import Path

import mitoray
from mitoray.io.folder_settings import read_folder_settings

MITOSES = {"amibr": "*/MIDOG21-*.jpg", "atnorm-md": "*/*.jpg", "atnorm-br": "*/*.jpg"}
"""The open patches of each set. AMi-Br's others, from TUPAC16, are test data."""

PATIENTS = {"tcga-breast": r"^TCGA-\w+-\w+", "tnbc": r"^\d+"}
"""How a tissue file's name gives its patient. Each of the other folders counts as one case."""


def link_files(source: Path, pattern: str, target: Path) -> None:
    for path in source.glob(pattern):
        link = target / path.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(path.resolve())


def list_folders(data: Path, more_tissue: Path, links: Path) -> list[dict]:
    """Lays the open sets out under `links`, and returns them as the setting `data`."""
    folders = []
    for name, pattern in MITOSES.items():
        link_files(data / name, pattern, links / name)
        settings = read_folder_settings(data / name).model_dump(include={"mpp", "case"})
        labels = {"positive": ["normal", "atypical"], "negative": []}
        folders.append({"path": links / name} | settings | labels)
    for source in sorted([*data.glob("tissue/*"), *more_tissue.glob("*")], key=lambda p: p.name):
        name = source.name
        link_files(source, "*.jpg", links / name / name)
        mpp = read_folder_settings(source).mpp
        folders.append({"path": links / name, "mpp": mpp, "case": PATIENTS.get(name)})
    return folders


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("more_tissue", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--config", type=Path, default=Path(__file__).with_name("recipe.yaml"))
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    folders = list_folders(args.data, args.more_tissue, Path(f"{args.out}-data").absolute())
    mitoray.train(config=args.config, set={"data": folders}, out=args.out)


if __name__ == "__main__":
    main()
