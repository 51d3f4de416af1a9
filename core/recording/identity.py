"""What tells one saved model from another, whatever their files are called."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

_GENERIC_STEMS = ("inference", "__model__", "model")
_TENSOR_START = bytes(12)
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Identity:
    """`digest` covers the program and its weights. A program built in memory has no weights yet."""

    path: str | None
    digest: str
    is_saved: bool = True

    @staticmethod
    def of_files(program: Path, params: Path | None = None) -> Identity:
        files = [program, *_weight_files(program, params)]
        path = program.absolute().parent.resolve() / program.name
        return Identity(str(path), digest_of(chunk for file in files for chunk in _chunks(file)))

    def names(self) -> list[str]:
        """What people call the model, and then the same behind each folder above it."""
        if self.path is None:
            return ["program"]
        path = Path(self.path)
        parts = [*path.parent.parts[1:], *([] if path.stem in _GENERIC_STEMS else [path.stem])]
        return ["-".join(parts[-count:]).lstrip(".") or "model" for count in (1, 2)]


def digest_of(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def _weight_files(program: Path, params: Path | None) -> list[Path]:
    combined = params or program.with_suffix(".pdiparams")
    if combined.is_file():
        return [combined]
    folder = combined if combined.is_dir() else program.parent
    files = (file for file in sorted(folder.iterdir()) if file.is_file())
    return [file for file in files if next(_chunks(file), b"").startswith(_TENSOR_START)]


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")
