"""Downloads the presets' pretrained weights, for nodes that cannot reach the internet."""

import argparse
import sys
from pathlib import Path

from mitoray import MitorayError
from mitoray.networks.weights import fetch_weights
from mitoray.training.config import FOR_MIXED_DATA, PRESETS, resolve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what HF_HUB_CACHE will name")
    parser.add_argument("--preset", nargs="+", choices=PRESETS, default=["default"])
    args = parser.parse_args()
    sections = {FOR_MIXED_DATA["backbone"]["name"]: "backbone"}
    for config in (resolve({"preset": preset}) for preset in args.preset):
        sections[config.segmenter.encoder] = "segmenter"
        sections[config.backbone.name] = "backbone"
    try:
        for name, section in sections.items():
            print(fetch_weights(name, section, args.folder))
    except MitorayError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
