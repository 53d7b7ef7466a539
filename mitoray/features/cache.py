"""Arrays stored under a key made from everything that produced them."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy

from mitoray.common.files import write_atomically

Arrays = dict[str, np.ndarray]


class ArrayCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        path = self.folder / key[:2] / f"{key}.safetensors"
        try:
            return safetensors.numpy.load(path.read_bytes())
        except (FileNotFoundError, safetensors.SafetensorError):
            arrays = {name: np.ascontiguousarray(array) for name, array in compute().items()}
        write_atomically(path, safetensors.numpy.save(arrays))
        return arrays
