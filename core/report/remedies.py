"""For each decision, the option that changes it, or why none does."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

from ..amp.hazards.forward_pass import largest_safe
from ..ir.dtypes import BF16, FP16, LOW
from ..ops import desc_signature, has_kernel, pir_signature, spec
from .schema import CastEntry, OpEntry, Report, Survey

_MATMULS = ("matmul", "matmul_v2", "mul")


class Flag(NamedTuple):
    name: str
    values: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name} {shlex.quote(','.join(self.values))}" if self.values else self.name


class Remedy(NamedTuple):
    """What to change in the command. Without a flag to add or remove, `text` says why not."""

    text: str
    add: tuple[Flag, ...] = ()
    # A flag with values loses just those.
    remove: tuple[Flag, ...] = ()

    @property
    def option(self) -> str:
        """Ready to paste into a command."""
        return " ".join(map(str, self.add))

    @property
    def sentence(self) -> str:
        """What stands before `option`."""
        steps = [
            f"take {', '.join(flag.values)} out of {flag.name}"
            if flag.values
            else f"leave out {flag.name}"
            for flag in self.remove
        ]
        if self.add:
            steps.append("add")
        if not steps:
            return self.text
        sentence = f"{self.text}, {' and '.join(steps)}"
        return sentence if self.add else f"{sentence}."


def merged(remedies: Iterable[Remedy]) -> Counter[Remedy]:
    """One remedy for all those that differ only in the ops that they list, and their number."""

    def joined(flags: Iterable[Flag]) -> tuple[Flag, ...]:
        values: dict[str, set[str]] = {}
        for flag in flags:
            values.setdefault(flag.name, set()).update(flag.values)
        return tuple(Flag(name, tuple(sorted(own))) for name, own in values.items())

    counts = Counter(remedies)
    alike: dict[tuple[str, ...], list[Remedy]] = {}
    for remedy in counts:
        names = (flag.name for flag in (*remedy.add, *remedy.remove))
        alike.setdefault((remedy.text, *names), []).append(remedy)
    result = Counter[Remedy]()
    for group in alike.values():
        add = joined(flag for remedy in group for flag in remedy.add)
        remove = joined(flag for remedy in group for flag in remedy.remove)
        result[Remedy(group[0].text, add, remove)] = sum(counts[remedy] for remedy in group)
    return result


def _none(why: str) -> Remedy:
    return Remedy(f"No option changes this: {why}.")


_UNKNOWN = Remedy("No option is known to change this.")


def _origin(op: OpEntry, code: str) -> int | None:
    """The op at which this one's first or second reason starts, if either has that code."""
    reason = op["reason"]
    also = reason.get("also") if reason else None
    if reason and reason["code"] == code:
        cause = op["cause"]
    elif also and also["code"] == code:
        cause = also["cause"]
    else:
        return None
    return op["number"] if cause is None else cause


class Remedies:
    """For the ops and casts of one of a report's programs."""

    def __init__(self, report: Report, program: Survey) -> None:
        self.report, self.program, self.options = report, program, report["options"]
        self.trains = "training" in report or "split" in report
        # Programs have many ops of few types.
        self._listings: dict[tuple[str, str], Remedy] = {}

    def of_op(self, op: OpEntry) -> Remedy | None:
        reason = op["reason"]
        if reason is None:
            return None
        if op["precision"] in LOW and reason["code"] not in ("already-low", "own-cast"):
            return self.black_list(op)
        remedy = self._for(reason["code"], op, reason["text"])
        also = reason.get("also")
        if not also or not remedy.add or remedy.add[0].name != "--white-list":
            return remedy
        second = self._for(also["code"], op, also["text"])
        if not second.add:
            return second
        return Remedy("To lift a second reason as well", (*remedy.add, *second.add))

    def of_cast(self, cast: CastEntry) -> Remedy | None:
        reason = cast["reason"]
        if cast["cause"] is not None:
            return self.of_op(self.program["ops"][cast["cause"]])
        if reason is None:
            return None
        may_change_io = self.options["keep_io_types"] and "split" not in self.report
        if reason["code"] == "interface" and may_change_io:
            text = f"To feed and fetch {self.options['dtype']}"
            return Remedy(text, (Flag("--no-keep-io-types"),))
        if reason["code"] == "weight" and self.options["no_params"]:
            return Remedy("To store the weights low", remove=(Flag("--no-params"),))
        if reason["code"] == "weight" and self.trains and self.options["level"] != "O2":
            return Remedy("To keep the parameters low", (Flag("--level", ("O2",)),))
        found = REMEDIES.get(reason["code"])
        return found if isinstance(found, Remedy) else _none("its readers need the other precision")

    def _for(self, code: str, op: OpEntry, text: str) -> Remedy:
        found = REMEDIES.get(code, _UNKNOWN)
        return found if isinstance(found, Remedy) else found(self, op, text)

    def _kind(self, op_type: str) -> str:
        first, second = desc_signature(op_type), pir_signature(op_type)
        signature = (first or second) if self.program["format"] == "desc" else (second or first)
        return signature.kind if signature else op_type

    def _listed_as(self, op_type: str, option: str) -> tuple[str, ...]:
        """The names on one of the user's lists that stand for this type."""
        kind = self._kind(op_type)
        return tuple(n for n in self.options.get(option, ()) if self._kind(n) == kind)

    def _with(self, option: str, op_type: str) -> Flag:
        """With the names that the list has, since a flag replaces a config file's list."""
        names = sorted({*self.options.get(option, ()), op_type})
        return Flag(f"--{option.replace('_', '-')}", tuple(names))

    @cached_property
    def _codes(self) -> set[tuple[str, str]]:
        """Each op type with each of its reasons' codes."""
        return {(op["type"], op["reason"]["code"]) for op in self.program["ops"] if op["reason"]}

    @cached_property
    def _first_gradient(self) -> int:
        ops = self.program["ops"]
        return next((op["number"] for op in ops if "_grad" in op["type"]), len(ops))

    @cached_property
    def _masks(self) -> set[int]:
        """The ops that make a large value which reaches a softmax, and their constants."""
        ops = self.program["ops"]
        origins = self._origins("large-value", ("softmax",))
        operands = {name for number in origins for name in ops[number]["inputs"]}
        return origins | {op["number"] for op in ops if not operands.isdisjoint(op["outputs"])}

    @cached_property
    def _guards_of_probabilities(self) -> set[int]:
        return self._origins("epsilon", ("sigmoid", "softmax", "tanh"))

    def _origins(self, code: str, types: tuple[str, ...]) -> set[int]:
        """The ops from which those of these types have that reason."""
        ops = (op for op in self.program["ops"] if op["type"] in types)
        return {origin for op in ops if (origin := _origin(op, code)) is not None}

    def black_list(self, op: OpEntry, text: str = "") -> Remedy:
        key = ("black", op["type"])
        if key not in self._listings:
            # A gradient op runs as its forward op does, and no list speaks to it.
            forward = op["type"].partition("_grad")[0]
            what = "the weights of all ops" if self.report["target"] == "cpu" else "all ops"
            listed = self._listed_as(forward, "white_list")
            self._listings[key] = Remedy(
                f"To keep {what} of the same type in float32",
                (self._with("black_list", forward),),
                (Flag("--white-list", listed),) if listed else (),
            )
        return self._listings[key]

    def white_list(self, op: OpEntry, text: str = "") -> Remedy:
        if self.trains and op["number"] >= self._first_gradient:
            return _none("in the backward pass an op follows the gradients around it")
        key = ("white", op["type"])
        if key not in self._listings:
            remedy = Remedy(
                "To lower all ops of the same type", (self._with("white_list", op["type"]),)
            )
            if (f"{op['type'].rstrip('_')}_grad", "no-kernel") in self._codes:
                remedy = _none(f"its gradient has no {self.options['dtype']} kernel")
            self._listings[key] = remedy
        return self._listings[key]

    def unchecked(self, op: OpEntry, text: str) -> Remedy:
        """For a hazard that the white list overrides."""
        remedy = self.white_list(op)
        return remedy._replace(text="To take the risk") if remedy.add else remedy

    def level(self, op: OpEntry, text: str) -> Remedy:
        if self.options["level"] != "O0":
            return self.white_list(op)
        if self.options.get("runtime") == "fleet":
            return _none("Paddle's own servers train in float32 only")
        return Remedy("To use mixed precision", (Flag("--level", ("O1",)),))

    def op_class(self, op: OpEntry, text: str) -> Remedy:
        known = spec(self._kind(op["type"]))
        if known and known.category == "fp32":
            return self.unchecked(op, text)
        return _none("such an op works only in float32")

    def loss(self, op: OpEntry, text: str) -> Remedy:
        if text.startswith(op["type"]):
            return self.unchecked(op, text)
        return _none("the scaled gradient of the loss would overflow")

    def kernel(self, op: OpEntry, text: str) -> Remedy:
        if self.options["dtype"] == BF16 and BF16 in text and self._runs(op, FP16):
            return Remedy("To use the dtype that has a kernel", (Flag("--dtype", (FP16,)),))
        if self.options["dtype"] == FP16 and not self._runs(op, FP16) and self._runs(op, BF16):
            return Remedy("To use the dtype that has a kernel", (Flag("--dtype", (BF16,)),))
        return _none("the target cannot run it in low precision")

    def _runs(self, op: OpEntry, dtype: str) -> bool:
        """On a GPU. The other targets lower the same ops in either dtype."""
        types = [op["type"]]
        if (gradient := f"{op['type']}_grad", "no-kernel") in self._codes:
            types.append(gradient)
        is_gpu = self.report["target"] == "gpu"
        return is_gpu and all(has_kernel(name, self.program["format"], dtype) for name in types)

    def wider_range(self, op: OpEntry, text: str) -> Remedy:
        """For a value that is too large or too small for float16."""
        target = self.report["target"]
        sizes = map(float, re.findall(r"\b\d(?:\.\d+)?e\+\d+", text))
        is_beyond_both = max(sizes, default=0) > largest_safe(BF16) or "varies too little" in text
        if self.options["dtype"] == BF16 or is_beyond_both:
            return _none("neither low precision would hold these values")
        if target == "onnx":
            return _none("only bfloat16 would hold these values, and ONNX's tools lack it")
        # Paddle Inference turns a ProgramDesc's matmuls into ops that have no bfloat16 kernel.
        loses_matmuls = target == "gpu" and self.program["format"] == "desc" and not self.trains
        is_lost = loses_matmuls and op["type"] in _MATMULS
        if target == "gpu" and (is_lost or not self._runs(op, BF16)):
            return _none("only bfloat16 would hold these values, and the target lacks its kernel")
        price = "with fewer digits"
        if loses_matmuls and any((name, "white-list") in self._codes for name in _MATMULS):
            price += " and with most matmuls back in float32"
        return Remedy(f"To get float32's range, {price}", (Flag("--dtype", (BF16,)),))

    def large_value(self, op: OpEntry, text: str) -> Remedy:
        is_mask = _origin(op, "large-value") in self._masks
        if is_mask and not self.trains and not self.options["clamp_masks"]:
            return Remedy("If this is an attention mask", (Flag("--clamp-masks"),))
        return self.wider_range(op, text)

    def epsilon(self, op: OpEntry, text: str) -> Remedy:
        if _origin(op, "epsilon") in self._guards_of_probabilities:
            return _none("beside a probability near 1, either low precision would lose it")
        return self.wider_range(op, text)

    def of_cause(self, op: OpEntry, text: str) -> Remedy:
        """For an op that takes another's precision."""
        remedy = None if op["cause"] is None else self.of_op(self.program["ops"][op["cause"]])
        return remedy or _none("it runs in the precision of what it belongs to")

    def own_black_list(self, op: OpEntry, text: str) -> Remedy:
        if listed := self._listed_as(op["type"], "black_list"):
            return Remedy("To let ampify decide", remove=(Flag("--black-list", listed),))
        return Remedy("To let ampify decide", remove=(Flag("its [[region]]'s black_list"),))

    def region(self, op: OpEntry, text: str) -> Remedy:
        if "data" in self.report and text.startswith(("to meet ", "on the inputs")):
            advice = "Your data showed that this is needed"
            if text.startswith("to meet "):
                advice += ", and a looser --tolerance or --min-agreement keeps fewer ops"
            return Remedy(f"{advice}. To lower it unchecked", remove=(Flag("--inputs"),))
        return Remedy("To let ampify decide", remove=(Flag("its [[region]] in the config file"),))


def _leave_out(flag: str) -> Remedy:
    return Remedy("To let ampify decide", remove=(Flag(flag),))


# By the code of the reason for which an op stays float32, or a cast is there.
REMEDIES: dict[str, Remedy | Callable[[Remedies, OpEntry, str], Remedy]] = {
    "already-low": _none("the model was saved so"),
    "backward-control-flow": _none("the gradient of a block needs its tensors as they were"),
    "black-list": Remedies.white_list,
    "black-var": _leave_out("--black-vars"),
    "computes-fp32": _none("--target cpu rounds weights, and lowers no op"),
    "cancellation": Remedies.unchecked,
    "converted": _none("convert the original model instead"),
    "coordinates": _none("rounding would move where the model reads"),
    "epsilon": Remedies.epsilon,
    "fp16-guard": _leave_out("--fp16-guard"),
    "fp32-input": Remedies.white_list,
    "fp32-only": Remedies.op_class,
    "fp32-port": _none("the op beside it has this tensor only in float32"),
    "fp32-reader": Remedies.white_list,
    "fused": Remedies.of_cause,
    "gradient": Remedies.of_cause,
    "index-arithmetic": Remedies.unchecked,
    "interface": _none("what comes in or goes out here must keep its dtype"),
    "large-angle": _none("rounding the angle would change its sine"),
    "large-value": Remedies.large_value,
    "level": Remedies.level,
    "long-sum": Remedies.unchecked,
    "loss": Remedies.loss,
    "master-weight": _none("small updates would be lost in a low weight"),
    "no-kernel": Remedies.kernel,
    "norm-bound": Remedies.unchecked,
    "offset": Remedies.unchecked,
    "operand": _none("no op would gain by it"),
    "other-dtype": _none("only float32 ops are lowered"),
    "own-cast": _none("the model's own casts are kept"),
    "quantised": _none("rounding would flip the quantiser's bins"),
    "raw-input": Remedies.unchecked,
    "region": Remedies.region,
    "saves-casts": Remedies.white_list,
    "score": Remedies.unchecked,
    "shared-storage": _none("it must have the dtype in which that tensor is stored"),
    "sparse": _none("a table's rows are updated in float32"),
    "square": Remedies.unchecked,
    "statistics": Remedies.wider_range,
    "stored-low": Remedies.black_list,
    "tiny-value": Remedies.wider_range,
    "unbounded": Remedies.unchecked,
    "unknown-op": _none("ampify lowers only the ops that it knows"),
    "unpaired": _none("a gradient op and its forward op must share a precision"),
    "update": _none("small updates would be lost in low precision"),
    "user-black-list": Remedies.own_black_list,
    "weight": _none("something else reads or updates that weight in float32"),
}
