"""The options of `convert`. Each struct goes only to the code that reads it."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import InputError
from .declaration import Options, nested, option
from .parsers import (
    Choice,
    byte_size,
    count,
    flag,
    names_in_order,
    number,
    path_as_given,
    positive,
    share,
    text,
    texts,
    words,
)

LEVELS = ("O0", "OD", "O1", "O2")
DTYPES = ("float16", "bfloat16")
TARGETS = ("gpu", "cpu", "openvino", "onnx", "auto")
# Each is a runtime and a precision. They are in the order of how much they change.
CANDIDATE_NAMES = (
    "paddle-float32",
    "paddle-half",
    "onnxruntime-half",
    "onnxruntime-float32",
    "openvino-half",
    "openvino-float32",
    "openvino-bfloat16",
)
LOSS_SCALINGS = ("dynamic", "static", "none")
MODES = ("sync", "async", "geo", "federated", "auto")
RUNTIMES = ("ray", "fleet")
MOST_ROLES = 1024
MOST_MICRO_BATCHES = 256
MOST_CACHED_ROWS = 2**31 - 1
# It becomes the name of a folder.
PARTY_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")

METRIC_HELP = (
    "What an answer is: argmax, ctc, order, mask, boxes, cosine, value, or file.py:function."
)
AGREEMENT_SHOWN = "0.99, allowing for near ties and chance"
_SCHEDULE_HELP = (
    "The learning rate's schedule: exponential, natural-exp, inverse-time, noam, piecewise, "
    "cosine or polynomial, with Paddle's settings. A warm-up may come first, as in "
    "warmup:warmup_steps=100+cosine:T_max=5000."
)

_above_zero = number(float, "a number above 0, such as 1e-2", lambda n: n > 0)
_above_one = number(float, "a number above 1", lambda n: n > 1)
_below_one = number(float, "a number between 0 and 1", lambda n: 0 < n < 1)


class _Dtype(Choice):
    def __call__(self, given: Any) -> str:
        if re.fullmatch(r"(q?u?int|[iu])[48]", str(given).strip().lower()):
            raise ValueError(
                "ampify has no quantiser. Write model.onnx with --target onnx --level O0, quantise "
                "it with NNCF or onnxruntime.quantization, and check the result with "
                "`ampify verify MODEL FILE`."
            )
        return super().__call__(given)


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
    return tuple(r if isinstance(r, Region) else Region.of(**r) for r in given)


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


def _endpoints(given: Any) -> str:
    return text(",".join(given) if _is_texts(given) else given)


def _is_texts(given: Any) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(item, str) for item in given)


def _check_lists(options: "Region | PrecisionOptions") -> None:
    if both := set(options.white_list) & set(options.black_list):
        cause = f"{min(both)} is on both the white list and the black list."
        raise InputError(cause, "Take it off one of them.")


@dataclass(frozen=True, kw_only=True)
class ConvertFiles(Options):
    heading = "Files"

    output: Path | None = option(
        None, path_as_given, "The folder to write.", "DIR", shown="./NAME_amp", short="-o"
    )
    force: bool = option(False, flag, "Replace what an earlier convert wrote there.")
    dry_run: bool = option(False, flag, "Show what would be done, but write nothing.")
    params: Path | None = option(
        None, path_as_given, "The weight file or folder, if not beside the program."
    )
    startup: Path | None = option(
        None,
        path_as_given,
        "A training program's startup program.",
        shown="found in the folder MODEL",
    )
    config: Path | None = option(
        None, path_as_given, "A TOML file of these options. Flags win over it."
    )
    # Of the program whose ops the regions number, as ampify.toml records it.
    fingerprint: str | None = option(None, text)


@dataclass(frozen=True, kw_only=True)
class Region(Options):
    """Options for the ops that match every one of `scope`, `vars` and `ops` that is given."""

    scope: str | None = option(None, text)
    vars: tuple[str, ...] = option((), words)
    ops: str | None = option(None, _ops)
    level: str | None = option(None, Choice(LEVELS))
    promote: bool | None = option(None, flag)
    white_list: tuple[str, ...] = option((), words)
    black_list: tuple[str, ...] = option((), words)
    stage: int | None = option(None, count(0, MOST_ROLES))
    reason: str | None = option(None, text)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_lists(self)
        if not (self.scope or self.vars or self.ops):
            raise InputError("a region selects no ops.", "Give it a scope, vars or ops.")


@dataclass(frozen=True, kw_only=True)
class PrecisionOptions(Options):
    """What decides each op's precision. `resolved` fills in `level` and `promote`."""

    heading = "Precision"

    target: str = option(
        "gpu",
        Choice(TARGETS),
        "Where the model will run. With --inputs, auto finds the fastest runtime on this CPU.",
    )
    level: str | None = option(
        None,
        Choice(LEVELS),
        "How many ops run in low precision: none at O0, most at O2. Train on a CPU at O0.",
        shown="O1",
    )
    dtype: str = option("float16", _Dtype(DTYPES), "The low precision.")
    promote: bool | None = option(
        None,
        flag,
        "Run an op in fp32 if it reads both precisions.",
        shown="on; off at O2",
        negatable=True,
    )
    keep_io_types: bool = option(
        True, flag, "Keep the model's inputs and outputs in fp32.", negatable=True
    )
    no_params: bool = option(
        False,
        flag,
        "Write only the program, which then loads the original weights.",
        heading="Files",
    )

    white_list: tuple[str, ...] = option(
        (),
        words,
        "Op types to run in low precision, with commas between them.",
        "OPS",
        heading="Overrides",
        repeats=True,
    )
    black_list: tuple[str, ...] = option(
        (), words, "Op types to keep in fp32.", "OPS", heading="Overrides", repeats=True
    )
    black_vars: tuple[str, ...] = option(
        (),
        words,
        "Keep in fp32 the ops that read or write these variables.",
        "GLOBS",
        heading="Overrides",
        repeats=True,
    )
    fp16_guard: bool = option(
        False, flag, "Lower only ops built inside an fp16_guard.", heading="Overrides"
    )
    clamp_masks: bool = option(
        False,
        flag,
        "Shrink attention masks such as -1e9, so that they fit --dtype.",
        heading="Overrides",
    )
    region: tuple[Region, ...] = option((), _regions)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_lists(self)

    @property
    def lowers(self) -> bool:
        return self.level != "O0" or any(r.level not in (None, "O0") for r in self.region)

    def resolved(self, default_level: str = "O1") -> "PrecisionOptions":
        level = self.level or default_level
        promote = level != "O2" if self.promote is None else self.promote
        return replace(self, level=level, promote=promote)


@dataclass(frozen=True, kw_only=True)
class GateOptions(Options):
    heading = "Gates for CI"

    max_casts: int | None = option(None, count(0), "Exit 1 if there are more casts.", "N")
    min_coverage: float | None = option(
        None,
        share,
        "Exit 1 if a smaller share of convolutions and matmuls runs in low precision.",
        "F",
    )


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions(Options):
    heading = "With --inputs"

    inputs: Path | None = option(
        None,
        path_as_given,
        "Sample inputs to check on: a recording, .npz files or file.py:function. Needs Paddle.",
    )
    tolerance: float | None = option(
        None,
        _above_zero,
        "Keep ops in fp32 until the relative error is at most T.",
        "T",
        shown="1e-2; 1e-1 for bfloat16",
    )
    min_agreement: float | None = option(
        None,
        share,
        "Keep ops in fp32 until this share of answers is the same.",
        "F",
        shown=AGREEMENT_SHOWN,
    )
    metric: tuple[str, ...] = option(
        (), texts, METRIC_HELP, "[OUTPUT=]M", shown="inferred", repeats=True
    )


@dataclass(frozen=True, kw_only=True)
class AutoOptions(Options):
    heading = "With --target auto"

    threads: int = option(
        1, count(1, 1024), "The number of threads that you will deploy with.", "N"
    )
    # What was chosen, as ampify.toml records it.
    candidate: str | None = option(None, Choice(CANDIDATE_NAMES))
    onednn: bool = option(True, flag)


@dataclass(frozen=True, kw_only=True)
class LossScaleOptions(Options):
    heading = "Loss scaling"

    loss_scaling: str | None = option(
        None,
        Choice(LOSS_SCALINGS),
        "How to scale the loss.",
        shown="dynamic for float16, else none",
    )
    init_loss_scaling: float = option(65536.0, positive, "The loss scale to start from.", "F")
    incr_every_n_steps: int = option(
        2000, count(1), "Raise the scale after N steps without overflow.", "N"
    )
    decr_every_n_nan_or_inf: int = option(
        1, count(1), "Lower the scale after N overflows in a row.", "N"
    )
    incr_ratio: float = option(2.0, _above_one, "The factor by which the scale rises.", "F")
    decr_ratio: float = option(0.5, _below_one, "The factor by which the scale falls.", "F")

    @property
    def scales(self) -> bool:
        return self.loss_scaling not in (None, "none")


@dataclass(frozen=True, kw_only=True)
class UpdateOptions(Options):
    """How a training program updates its parameters."""

    heading = "Training"

    master_grad: bool = option(
        False,
        flag,
        "At O2, cast gradients to fp32 for the update. Loss scaling in float16 implies it.",
    )
    learning_rate: float | None = option(None, positive, "Replace the saved learning rate.", "F")
    lr_schedule: str | None = option(None, text, _SCHEDULE_HELP, "SPEC")
    feature: tuple[str, ...] | None = option(
        None,
        texts,
        "Train on raw data with hash, log1p or bucket:boundaries=1/10/100, as in C1..C26=hash.",
        "FEEDS=TRANSFORM",
        repeats=True,
    )
    hash_tables: tuple[str, ...] = option(
        (),
        words,
        "Let these embedding tables take any 64-bit key.",
        "GLOBS",
        heading="Embedding tables",
        repeats=True,
    )
    table_optimizer: str | None = option(
        None,
        text,
        "The sparse tables' optimizer: sgd, adagrad or adam, as in adagrad:learning_rate=0.05.",
        "SPEC",
        heading="Embedding tables",
    )


@dataclass(frozen=True, kw_only=True)
class CacheOptions(Options):
    heading = "Parameter servers"

    cache_rows: int | None = option(
        None, count(1, MOST_CACHED_ROWS), "Cache N table rows on each trainer.", "N"
    )
    cache_staleness: int | None = option(
        None, count(1), "Steps after which a trainer writes its cache back.", "N", shown="100"
    )


@dataclass(frozen=True, kw_only=True)
class FederationOptions(Options):
    heading = "With --mode federated"

    private: tuple[str, ...] | None = option(
        None, words, "Parameters that never leave a client.", "GLOBS", repeats=True
    )
    remote_tables: tuple[str, ...] | None = option(
        None,
        words,
        "Tables that stay on the servers. Only for a trial on one machine.",
        "GLOBS",
        repeats=True,
    )
    clients_per_round: int | None = option(
        None, count(1, MOST_ROLES), "How many clients train in each round.", "N", shown="all"
    )


@dataclass(frozen=True, kw_only=True)
class CutOptions(Options):
    heading = "Stages and parties"

    heter: bool | None = option(None, flag, "With --servers, cut the trainer into stages.")
    stage_workers: tuple[int, ...] | None = option(
        None, _worker_counts, "The number of workers in each stage.", "N,N,...", shown="--trainers"
    )
    party: tuple[str, ...] | None = option(
        None,
        _parties,
        "A party, and the feeds that it holds. Repeat it for each.",
        "NAME=FEEDS",
        repeats=True,
    )
    micro_batches: int | None = option(
        None,
        count(1, MOST_MICRO_BATCHES),
        "Divide each batch into N parts, so that stages overlap.",
        "N",
        shown="1",
    )


@dataclass(frozen=True, kw_only=True)
class SplitOptions(Options):
    heading = "Parameter servers"

    servers: int | None = option(
        None,
        count(1, MOST_ROLES),
        "Split the program between trainers and N parameter servers.",
        "N",
    )
    trainers: int = option(1, count(1, MOST_ROLES), "The number of trainers.", "N")
    mode: str = option("sync", Choice(MODES), "How the trainers' updates are combined.")
    k_steps: int = option(800, count(1), "Steps between geo or federated merges.", "N")
    trainer_memory: int = option(
        8 * 2**30, byte_size, "A trainer's memory, for --mode auto.", "SIZE", shown="8GiB"
    )
    min_block_size: int = option(
        81920, count(1), "The fewest elements in a block of a dense parameter.", "N"
    )
    cache: CacheOptions = nested(CacheOptions)
    runtime: str = option("ray", Choice(RUNTIMES), "Run on Ray, or on Paddle's own servers.")
    endpoints: str | None = option(
        None,
        _endpoints,
        "The servers' addresses, with --runtime fleet.",
        "HOST:PORT,...",
        shown="loopback",
    )
    federation: FederationOptions = nested(FederationOptions)
    cut: CutOptions = nested(CutOptions)

    @property
    def splits(self) -> bool:
        return bool(self.servers or self.cut.party)

    @property
    def cuts(self) -> bool:
        return bool(self.cut.heter or self.cut.party)


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(Options):
    files: ConvertFiles = nested(ConvertFiles)
    precision: PrecisionOptions = nested(PrecisionOptions)
    gates: GateOptions = nested(GateOptions)
    calibration: CalibrationOptions = nested(CalibrationOptions)
    auto: AutoOptions = nested(AutoOptions)
    scaling: LossScaleOptions = nested(LossScaleOptions)
    update: UpdateOptions = nested(UpdateOptions)
    split: SplitOptions = nested(SplitOptions)

    def resolved(self) -> "ConvertOptions":
        """These options, with the defaults that depend on other options filled in."""
        precision = self.precision.resolved("O0" if self.split.runtime == "fleet" else "O1")
        computes_in_fp32 = precision.target == "cpu" and self.split.splits
        may_underflow = precision.lowers and precision.dtype == "float16" and not computes_in_fp32
        loss_scaling = self.scaling.loss_scaling or ("dynamic" if may_underflow else "none")
        scaling = replace(self.scaling, loss_scaling=loss_scaling)
        return replace(self, precision=precision, scaling=scaling)
