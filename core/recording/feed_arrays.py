"""Feeds as a program holds them, to the arrays of an .npz."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

LOD_SUFFIX = ".lod"


def lod_key(name: str, level: int) -> str:
    """Nested sequences have their inner levels under NAME.lod.1 and so on."""
    return f"{name}{LOD_SUFFIX}" + (f".{level}" if level else "")


def npz_of(feeds: Mapping[str, Any]) -> bytes:
    """The values may be arrays, lists, any of Paddle's tensors, or a Predictor's handles."""
    buffer = io.BytesIO()
    # numpy.savez cannot take a feed named `file`.
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, tensor in feeds.items():
            levels = (np.array(level, np.int64) for level in _offsets(tensor))
            arrays = {lod_key(name, number): level for number, level in enumerate(levels)}
            for key, array in {name: _values(tensor), **arrays}.items():
                if array.dtype.kind not in "biufc":
                    raise TypeError(f"the feed {key} holds {array.dtype} values, not numbers")
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    return buffer.getvalue()


def _values(tensor: Any) -> Any:
    for method in ("copy_to_cpu", "as_ndarray", "numpy"):
        if hasattr(tensor, method):
            return getattr(tensor, method)()
    return np.asarray(tensor)


def _offsets(tensor: Any) -> Any:
    if hasattr(tensor, "get_tensor"):
        tensor = tensor.get_tensor()
    lod = getattr(tensor, "lod", ())
    return lod() if callable(lod) else lod
