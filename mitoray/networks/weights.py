"""Pretrained weights: all of them, or an error. Never random ones in their place."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import timm
import torch
from huggingface_hub import constants as hub
from huggingface_hub import hf_hub_download
from timm.models._hub import download_cached_file, get_cache_dir
from torch import nn

from mitoray.errors import MitorayError
from mitoray.storage import as_path, is_remote


@contextmanager
def name_load_errors(name: str, section: str) -> Iterator[None]:
    """Turns any failure to load weights into an error with the host and the remedy."""
    # timm warns of the classifier's weights, which a feature extractor has no use for.
    timm_log = logging.getLogger("timm.models._builder")
    timm_log.addFilter(mute := lambda record: record.levelno >= logging.ERROR)
    try:
        yield
    except MitorayError:
        raise
    except Exception as error:  # the hub, HTTP, safetensors and timm share no error type
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:160]}"
        host = urlsplit(_url_outside_hub(name) or "//huggingface.co").hostname
        raise MitorayError(
            f"Cannot load the pretrained weights of '{name}' ({cause}). Check the name and the"
            f" connection to {host}, or give a local file: --set {section}.weights=FILE."
            " For a machine that is offline, run jobs/fetch_weights.py on one that is not."
        ) from error
    finally:
        timm_log.removeFilter(mute)


def fetch_weights(name: str, section: str, folder: Path) -> Path:
    """Downloads a timm model's weights into `folder`, which HF_HUB_CACHE must then name."""
    with name_load_errors(name, section):
        if url := _url_outside_hub(name):
            return Path(download_cached_file(url, cache_dir=folder))
        repository = timm.get_pretrained_cfg(name).hf_hub_id
        return Path(hf_hub_download(repository, "model.safetensors", cache_dir=folder))


def _url_outside_hub(name: str) -> str | None:
    """Returns the address of weights that timm does not keep on the hub, such as Xception's."""
    with suppress(RuntimeError):  # the name has an unknown tag
        source = timm.get_pretrained_cfg(name)
        return source.url if source and not source.hf_hub_id else None
    return None


def _cache_outside_hub(name: str) -> str | None:
    """Returns the folder that has such weights already. Offline, there must be one."""
    if not (url := _url_outside_hub(name)):
        return None
    file = Path(urlsplit(url).path).name
    for folder in hub.HF_HUB_CACHE, get_cache_dir():
        if Path(folder, file).is_file():
            return folder
    if hub.HF_HUB_OFFLINE:
        raise FileNotFoundError(f"HF_HUB_OFFLINE is set, and HF_HUB_CACHE lacks {file}")
    return None


def build_with_weights[Network: nn.Module](
    build: Callable[..., Network], name: str, weights: str, section: str
) -> Network:
    """Calls a timm builder for `weights`: `pretrained`, `random` or the path or URI of a file."""
    with name_load_errors(name, section), tempfile.TemporaryDirectory() as scratch:
        if weights == "random":
            return build(pretrained=False)
        file = as_path(weights)
        if is_remote(file):
            Path(scratch, file.name).write_bytes(file.read_bytes())
            file = Path(scratch, file.name)
        overlay = None if weights == "pretrained" else {"file": str(file), "source": "file"}
        cache = None if overlay else _cache_outside_hub(name)
        network = build(pretrained=True, pretrained_cfg_overlay=overlay, cache_dir=cache)
        if overlay is None and ":" not in name:
            return network
        twin = build(pretrained=True, pretrained_cfg_overlay=overlay).state_dict()
    # timm passes over missing keys in silence. What was not loaded differs between two builds.
    missing = [key for key, value in network.state_dict().items() if not value.equal(twin[key])]
    if missing:
        raise MitorayError(
            f"{name if overlay is None else weights}: lacks {len(missing)} of the weights of"
            f" '{name}', such as {missing[0]}. Give a checkpoint with timm's names for that model."
        )
    return network


class Normalise(nn.Module):
    """Converts uint8 pixels (n, height, width, 3) to what the pretrained weights expect."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(1, 3, 1, 1))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std
