"""Downloads the presets' pretrained weights, for nodes that cannot reach huggingface.co."""

import argparse
import shutil
from pathlib import Path

import timm
from huggingface_hub import hf_hub_download

from mitoray.training.config import PRESETS, resolve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", nargs="+", choices=PRESETS, default=["default"])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "weights")
    args = parser.parse_args()
    configs = [resolve({"preset": preset}) for preset in args.preset]
    for name in sorted({n for c in configs for n in (c.segmenter.encoder, c.backbone.name)}):
        source = Path(hf_hub_download(timm.get_pretrained_cfg(name).hf_hub_id, "model.safetensors"))
        # The hub's cache layout, but without its links to blobs, which a job would upload twice.
        model, revision = args.out / source.parents[2].name, source.parent.name
        for folder in (model / "refs", model / "snapshots" / revision):
            folder.mkdir(parents=True, exist_ok=True)
        (model / "refs/main").write_text(revision)
        print(shutil.copyfile(source, model / "snapshots" / revision / source.name))


if __name__ == "__main__":
    main()
