"""Arrays stored under a key made from everything that produced them."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from mitoray.common.files import write_atomically
from mitoray.common.storage import read_whole

Arrays = dict[str, np.ndarray]


class ArrayCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: str) -> Arrays | None:
        try:
            return safetensors.numpy.load(read_whole(self._path(key)))
        except (FileNotFoundError, safetensors.SafetensorError):
            return None

    def put(self, key: str, arrays: Arrays) -> None:
        packed = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        write_atomically(self._path(key), safetensors.numpy.save(packed))

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.safetensors"
