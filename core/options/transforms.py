"""The transforms of `--feature`: how they are written, and the file that keeps them by a model."""

from collections.abc import Mapping
from itertools import pairwise
from os.path import lexists
from pathlib import Path
from typing import Annotated, Literal, cast

import numpy as np
from msgspec import Meta, Struct

from ..errors import InputError, did_you_mean
from .config_file import CONFIG_NAME, read_struct, recorded_options, struct_text
from .parsers import names_in_order

TRANSFORMS_NAME = "ampify-features.toml"
MOST_BOUNDARIES = 4096
# What a missing number reads as, where its bucket can be a padding id. No boundary is as low.
NO_NUMBER = float(np.finfo(np.float32).min)
LOWEST_BOUNDARY = -3e38

_Id = Annotated[int, Meta(ge=0)]
_HEADER = "# The transforms of --feature, as `ampify convert` fitted them to the tables.\n"
_FORMS = "hash, hash:salt=NAME,rows=N,keep=first, log1p or bucket:boundaries=1/10/100"
_SETTINGS = {"hash": ("salt", "rows", "keep"), "log1p": (), "bucket": ("boundaries",)}


class Hash(Struct, frozen=True, omit_defaults=True, tag="hash", tag_field="transform"):
    """Text becomes an id as the data is read."""

    salt: str
    # The ids lie below it. None is for a hash table, which takes all 64 bits.
    rows: Annotated[int, Meta(ge=2)] | None = None
    # The id that no text gets.
    padding: _Id | None = None
    # Which words stay, of a list that is too long for its feed. With None, that is a bad line.
    keep: Literal["first", "last"] | None = None

    def __str__(self) -> str:
        kept = f", keeping a list's {self.keep} words" if self.keep else ""
        into = f"{self.rows:,} rows" if self.rows else "64-bit keys"
        return f"hash with the salt {self.salt} into {into}{_avoiding(self.padding)}{kept}"


class Log1p(Struct, frozen=True, tag="log1p", tag_field="transform"):
    def __str__(self) -> str:
        return "log1p"


class Bucket(Struct, frozen=True, omit_defaults=True, tag="bucket", tag_field="transform"):
    """A number becomes the count of the boundaries that it reaches."""

    boundaries: tuple[float, ...]
    # The id that the counts skip, and that a missing number gets.
    padding: _Id | None = None

    def __str__(self) -> str:
        boundaries = "/".join(f"{boundary:.9g}" for boundary in self.boundaries)
        return f"bucket at {boundaries}{_avoiding(self.padding)}"


Transform = Hash | Log1p | Bucket
# By the names of their feeds.
Transforms = Mapping[str, Transform]


def _avoiding(padding: int | None) -> str:
    return "" if padding is None else f", with the padding id {padding}"


def parse_feature(entry: str) -> tuple[tuple[str, ...], Transform]:
    """FEEDS=TRANSFORM. A hash without a salt of its own has an empty one."""

    def bad(problem: str, hint: str = "") -> InputError:
        remedy = f"{hint}Write FEEDS=TRANSFORM, where that is {_FORMS}."
        return InputError(f"--feature {entry} {problem}.", remedy)

    left, _, right = entry.partition("=")
    kind, _, rest = (part.strip() for part in right.partition(":"))
    feeds, kind = names_in_order(left), kind.lower()
    if not feeds or kind not in _SETTINGS:
        raise bad("names no transform" if feeds else "names no feed", did_you_mean(kind, _SETTINGS))
    pairs = [setting.partition("=") for setting in names_in_order(rest)]
    settings = {name.strip(): value.strip() for name, _, value in pairs}
    is_known = settings.keys() <= set(_SETTINGS[kind]) and all(settings.values())
    if not is_known or len(settings) < len(pairs):
        raise bad(f"has settings that {kind} does not take")
    if kind == "log1p":
        return feeds, Log1p()
    if kind == "hash":
        rows = settings.get("rows")
        if rows and not (rows.isdecimal() and len(rows) < 19 and int(rows) > 1):
            raise bad("needs a whole number above 1 for its rows")
        if settings.get("keep") not in (None, "first", "last"):
            raise bad("can keep only the first or the last")
        keep = cast(Literal["first", "last"] | None, settings.get("keep"))
        return feeds, Hash(settings.get("salt", ""), int(rows) if rows else None, keep=keep)
    try:
        boundaries = tuple(map(float, settings.get("boundaries", "").split("/")))
    except ValueError:
        raise bad("needs numbers for its boundaries") from None
    if len(boundaries) > MOST_BOUNDARIES:
        raise InputError(f"a bucket has at most {MOST_BOUNDARIES:,} boundaries.", "Give fewer.")
    is_finite = all(abs(boundary) < -LOWEST_BOUNDARY for boundary in boundaries)
    if not is_finite or any(a >= b for a, b in pairwise(np.array(boundaries, np.float32))):
        raise bad("needs boundaries that rise, also as float32")
    return feeds, Bucket(boundaries)


class _TransformsFile(Struct, frozen=True):
    schema_version: Literal[1]
    features: dict[str, Transform]


def transforms_text(transforms: Transforms) -> str:
    return _HEADER + struct_text(_TransformsFile(1, dict(transforms)))


def read_transforms(folder: Path) -> dict[str, Transform]:
    """Those of the training program that `convert` wrote there."""
    path, remedy = folder / TRANSFORMS_NAME, "Convert again, and keep the folder's files together."
    if lexists(path):
        return read_struct(path, _TransformsFile, remedy).features
    if (options := recorded_options(folder)) and options.update.feature:
        raise InputError(f"{folder / CONFIG_NAME} has a feature, and {path} is missing.", remedy)
    return {}
