"""The options that decide what a conversion writes. `ampify.toml` holds exactly these."""

import re
from dataclasses import dataclass, fields, replace
from os import PathLike
from typing import Any

from .errors import InputError
from .validation import (
    byte_size,
    choice,
    count,
    flag,
    known_keys,
    names_in_order,
    number,
    option,
    parse_fields,
    positive,
    text,
    words,
)

StrPath = str | PathLike[str]

LEVELS = ("O0", "OD", "O1", "O2")
DTYPES = ("float16", "bfloat16")
TARGETS = ("gpu", "cpu", "openvino", "onnx")
LOSS_SCALINGS = ("dynamic", "static", "none")
MODES = ("sync", "async", "geo", "federated", "auto")
RUNTIMES = ("ray", "fleet")
DEVICES = ("cpu", "gpu")
MOST_ROLES = 1024
MOST_MICRO_BATCHES = 256
MOST_CACHED_ROWS = 2**31 - 1
# It becomes the name of a folder.
PARTY_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


def op_ranges(text: str) -> list[range]:
    """Op numbers as a region writes them: "3,10-12"."""
    found = [
        re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part) for part in text.split(",")
    ]
    ranges = [range(int(m[1]), int(m[2] or m[1]) + 1) if m else range(0) for m in found]
    if not all(ranges):
        raise ValueError('Give op numbers as `inspect --ops` shows them, such as "3,10-12".')
    return ranges


def _ops(given: Any) -> str:
    text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    return ",".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in op_ranges(text))


def _regions(given: Any) -> tuple["Region", ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(r, Region | dict) for r in given):
        raise ValueError("Write each region as a [[region]] table.")
    return tuple(r if isinstance(r, Region) else Region(**known_keys(Region, r)) for r in given)


def _worker_counts(given: Any) -> tuple[int, ...]:
    counts = given if isinstance(given, list | tuple) else str(given).split(",")
    return tuple(map(count(1, MOST_ROLES), counts))


def _parties(given: Any) -> tuple[str, ...]:
    """Each as NAME=FEED,FEED."""
    if isinstance(given, dict):
        given = [f"{name}={','.join(names_in_order(feeds))}" for name, feeds in given.items()]
    parts = [entry.partition("=") for entry in given] if _is_texts(given) else []
    parties = {name.strip(): ",".join(names_in_order(feeds)) for name, _, feeds in parts}
    if not all(PARTY_NAME.fullmatch(name) and feeds for name, feeds in parties.items()):
        raise ValueError("Write NAME=FEED,FEED, with a name of letters, digits, - and _.")
    if not 2 <= len({name.lower() for name in parties}) == len(parts) <= MOST_ROLES:
        raise ValueError("Give --party NAME=FEEDS two or more times, each with another name.")
    return tuple(f"{name}={feeds}" for name, feeds in parties.items())


def _check_lists(options: "Region | ConvertOptions") -> None:
    if both := set(options.white_list) & set(options.black_list):
        cause = f"{min(both)} is on both the white list and the black list."
        raise InputError(cause, "Take it off one of them.")


@dataclass(frozen=True, kw_only=True)
class Region:
    """Options for the ops that match every one of `scope`, `vars` and `ops` that is given."""

    scope: str | None = option(None, text)
    vars: tuple[str, ...] = option((), words)
    ops: str | None = option(None, _ops)
    level: str | None = option(None, choice(LEVELS))
    promote: bool | None = option(None, flag)
    white_list: tuple[str, ...] = option((), words)
    black_list: tuple[str, ...] = option((), words)
    stage: int | None = option(None, count(0, MOST_ROLES))
    reason: str | None = option(None, text)

    def __post_init__(self) -> None:
        parse_fields(self)
        _check_lists(self)
        if not (self.scope or self.vars or self.ops):
            raise InputError("a region selects no ops.", "Give it a scope, vars or ops.")


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """Each field is the flag of the same name. None leaves the choice to `resolved`."""

    target: str = option("gpu", choice(TARGETS))
    level: str | None = option(None, choice(LEVELS))
    dtype: str = option("float16", choice(DTYPES))
    promote: bool | None = option(None, flag)
    keep_io_types: bool = option(True, flag)
    no_params: bool = option(False, flag)

    white_list: tuple[str, ...] = option((), words)
    black_list: tuple[str, ...] = option((), words)
    black_vars: tuple[str, ...] = option((), words)
    fp16_guard: bool = option(False, flag)
    clamp_masks: bool = option(False, flag)

    max_casts: int | None = option(None, count(0))
    min_coverage: float | None = option(
        None, number(float, "a share from 0 to 1, such as 0.9", lambda n: 0 <= n <= 1)
    )

    loss_scaling: str | None = option(None, choice(LOSS_SCALINGS))
    init_loss_scaling: float = option(65536.0, positive)
    incr_every_n_steps: int = option(2000, count(1))
    decr_every_n_nan_or_inf: int = option(1, count(1))
    incr_ratio: float = option(2.0, number(float, "a number above 1", lambda n: n > 1))
    decr_ratio: float = option(0.5, number(float, "a number between 0 and 1", lambda n: 0 < n < 1))
    master_grad: bool = option(False, flag)
    learning_rate: float | None = option(None, positive)
    lr_schedule: str | None = option(None, text)
    hash_tables: tuple[str, ...] = option((), words)
    table_optimizer: str | None = option(None, text)

    servers: int | None = option(None, count(1, MOST_ROLES))
    trainers: int = option(1, count(1, MOST_ROLES))
    mode: str = option("sync", choice(MODES))
    k_steps: int = option(800, count(1))
    trainer_memory: int = option(8 * 2**30, byte_size)
    min_block_size: int = option(81920, count(1))
    cache_rows: int | None = option(None, count(1, MOST_CACHED_ROWS))
    cache_staleness: int | None = option(None, count(1))
    runtime: str = option("ray", choice(RUNTIMES))
    endpoints: str | None = option(None, lambda v: text(",".join(v) if _is_texts(v) else v))
    private: tuple[str, ...] | None = option(None, words)
    remote_tables: tuple[str, ...] | None = option(None, words)
    clients_per_round: int | None = option(None, count(1, MOST_ROLES))
    heter: bool | None = option(None, flag)
    stage_workers: tuple[int, ...] | None = option(None, _worker_counts)
    party: tuple[str, ...] | None = option(None, _parties)
    micro_batches: int | None = option(None, count(1, MOST_MICRO_BATCHES))

    region: tuple[Region, ...] = option((), _regions)

    def __post_init__(self) -> None:
        parse_fields(self)
        _check_lists(self)

    @property
    def lowers(self) -> bool:
        return self.level != "O0" or any(r.level not in (None, "O0") for r in self.region)

    @property
    def splits(self) -> bool:
        return bool(self.servers or self.party)

    @property
    def cuts(self) -> bool:
        return bool(self.heter or self.party)

    def resolved(self) -> "ConvertOptions":
        """These options, with the defaults that depend on other options filled in."""
        level = self.level or ("O0" if self.runtime == "fleet" else "O1")
        lowers = replace(self, level=level).lowers
        is_wide = self.target == "cpu" and self.splits
        scaling = "dynamic" if lowers and self.dtype == "float16" and not is_wide else "none"
        promote = level != "O2" if self.promote is None else self.promote
        return replace(
            self, level=level, promote=promote, loss_scaling=self.loss_scaling or scaling
        )


def _is_texts(given: Any) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(item, str) for item in given)


def _names_from(first: str, stop: str) -> tuple[str, ...]:
    names = [member.name for member in fields(ConvertOptions)]
    return tuple(names[names.index(first) : names.index(stop)])


TRAINING_OPTIONS = _names_from("loss_scaling", "servers")
SPLIT_OPTIONS = _names_from("servers", "region")
