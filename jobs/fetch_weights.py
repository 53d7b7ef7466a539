"""Downloads the presets' pretrained weights, for nodes that cannot reach huggingface.co."""

import argparse
from pathlib import Path

import timm
from huggingface_hub import hf_hub_download

from mitoray.training.config import PRESETS, resolve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what HF_HUB_CACHE will name")
    parser.add_argument("--preset", nargs="+", choices=PRESETS, default=["default"])
    args = parser.parse_args()
    configs = [resolve({"preset": preset}) for preset in args.preset]
    names = [(c.segmenter.encoder, c.referee.encoder, c.backbone.name) for c in configs]
    for name in sorted(set().union(*names)):
        repository = timm.get_pretrained_cfg(name).hf_hub_id
        print(hf_hub_download(repository, "model.safetensors", cache_dir=args.folder))


if __name__ == "__main__":
    main()
