"""What stayed in fp32, grouped by reason for a summary."""

from collections import Counter, defaultdict

from msgspec import Struct

from ..ir.dtypes import FP32
from .schema import Surveys
from .survey import each_program

TITLES = {
    "backward-control-flow": "in a loop or branch with a gradient",
    "black-list": "on the black list at O1",
    "black-var": "touch a black variable",
    "cancellation": "compute distances or spectra, whose terms cancel",
    "converted": "left by an earlier conversion",
    "coordinates": "compute where a sampler reads",
    "epsilon": "rely on an epsilon",
    "fp16-guard": "outside every fp16_guard",
    "fp32-input": "read a float32 tensor",
    "fp32-only": "need float32",
    "fp32-reader": "are read in float32",
    "fused": "fused with an op that stays float32",
    "gradient": "gradients of float32 ops",
    "index-arithmetic": "compute positions or sizes",
    "large-angle": "compute large angles",
    "large-value": "handle values that are too large",
    "level": "not lowered at this level",
    "long-sum": "handle sums of very many terms",
    "loss": "compute the loss",
    "no-kernel": "no kernel in the target",
    "norm-bound": "can overflow, by the weights after a norm",
    "offset": "add a small quantity to a large one",
    "quantised": "feed a quantiser",
    "raw-input": "read fed columns that tiny weights show to be large",
    "region": "kept by a region or by --inputs",
    "saves-casts": "would only add casts",
    "score": "compute the scores that are ranked",
    "shared-storage": "work on a float32 tensor in place",
    "sparse": "look up a table with a sparse gradient",
    "square": "compute or sum squares",
    "statistics": "out of range by saved statistics",
    "tiny-value": "handle values that are too small",
    "unbounded": "handle results without a bound",
    "unknown-op": "unknown to ampify",
    "unpaired": "gradients without a forward op",
    "user-black-list": "on your black list",
}
# These were never candidates. The last two are no reasons, but what an op without one is.
_UNREMARKABLE = {
    "operand": "constants that are read as they are",
    "own-cast": "the model's own casts",
    "computes-fp32": "compute in float32 on this target",
    "stored-low": "compute in float32 from weights that are stored low",
    "update": "the update",
    "master-weight": "update a master weight",
    "added": "added by ampify",
    "none": "compute nothing: feeds, fetches, weights and sizes",
}

# Of the casts that no op's reason explains.
_OF_CASTS = {
    "interface": "feeds and fetches keep their dtype",
    "weight": "weights that are stored in float32",
    "fp32-port": "tensors that a low op has only in float32",
}
# Of the ops that are not fp32, under "low-" or "other-" and the code.
_NOT_FP32 = {
    "low-added": "added by ampify",
    "low-already-low": "were saved so",
    "low-follows": "follow their neighbours",
    "low-fused": "fused with a lowered op",
    "low-gradient": "gradients of lowered ops",
    "low-level": "lowered at this level",
    "low-master-weight": "update a master weight",
    "low-none": "compute nothing: weights and sizes",
    "low-own-cast": "the model's own casts",
    "low-saves-casts": "save casting a whole table",
    "low-white-list": "on the white list",
    "other-added": "added by ampify",
    "other-none": "handle no floats",
    "other-other-dtype": "run in another dtype",
}


def reason_titles() -> dict[str, str]:
    return TITLES | _UNREMARKABLE | _OF_CASTS | _NOT_FP32


class KeptGroup(Struct, frozen=True):
    code: str
    title: str
    types: Counter[str]
    # How many of the program's casts these ops force.
    casts: int


def kept_groups(report: Surveys) -> list[KeptGroup]:
    """The ops that might have been lowered, the largest group first."""
    return [group for group in fp32_groups(report) if group.code not in _UNREMARKABLE]


def fp32_groups(report: Surveys) -> list[KeptGroup]:
    """Every fp32 op but the added casts, with those that were never candidates last."""
    types: dict[str, Counter[str]] = defaultdict(Counter)
    casts = Counter[str]()
    for survey in each_program(report):
        for op in survey["ops"]:
            if op["precision"] == FP32:
                types[op["reason"]["code"] if op["reason"] else "none"][op["type"]] += 1
        for added in survey["added_ops"]:
            if added["precision"] == FP32:
                types["added"][added["type"]] += 1
        casts.update(cast["reason"]["code"] for cast in survey["casts"] if cast["reason"])
    titles = TITLES | _UNREMARKABLE
    groups = [KeptGroup(c, titles.get(c, c), kept, casts[c]) for c, kept in types.items()]
    return sorted(groups, key=lambda group: (group.code in _UNREMARKABLE, -group.types.total()))
