"""Pretrained weights: all of them, or an error. Never random ones in their place."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from torch import nn

from mitoray.common.errors import MitorayError
from mitoray.common.storage import as_path, is_remote

Network = TypeVar("Network", bound=nn.Module)


@contextmanager
def loading(name: str, section: str) -> Iterator[None]:
    # timm warns of the classifier's weights, which a feature extractor has no use for.
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)
    try:
        yield
    except MitorayError:
        raise
    except Exception as error:  # the hub, HTTP, safetensors and timm share no error type
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:160]}"
        raise MitorayError(
            f"Cannot load the pretrained weights of '{name}' ({cause}). Check the name and the"
            f" connection to huggingface.co, or give a local file: --set {section}.weights=FILE."
        ) from error


def with_weights(build: Callable[..., Network], name: str, weights: str, section: str) -> Network:
    """Calls a timm builder for `weights`: `pretrained`, `random` or the path or URI of a file."""
    with loading(name, section), tempfile.TemporaryDirectory() as scratch:
        if weights == "random":
            return build(pretrained=False)
        file = as_path(weights)
        if is_remote(file):
            Path(scratch, file.name).write_bytes(file.read_bytes())
            file = Path(scratch, file.name)
        overlay = None if weights == "pretrained" else {"file": str(file), "source": "file"}
        network = build(pretrained=True, pretrained_cfg_overlay=overlay)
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
