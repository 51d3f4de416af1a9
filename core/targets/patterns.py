"""Finds the shapes of dataflow that runtimes fuse. What each makes of them is a target's to say."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from ..ir.dataflow import readers
from ..ir.model import Op, Program, Value

MATMULS = ("matmul", "legacy_matmul", "matmul_with_flatten")
_CONVOLUTIONS = ("conv2d", "depthwise_conv2d")


class Attention(Struct, frozen=True):
    """Self-attention, from its projections to the reshape that joins its heads."""

    ops: tuple[Op, ...]
    # Whether one matmul projects the queries, keys and values.
    is_packed: bool
    scales: Literal["queries", "scores"]
    has_mask: bool
    # The matmul of queries by keys, and the `scale` of its result if there is one.
    scoring: tuple[Op, ...]


def _is_identity(op: Op) -> bool:
    """Runtimes remove these before they look for patterns."""
    if op.kind == "dropout":
        return op.attrs.get("mode") == "upscale_in_train"
    if op.kind == "scale":
        given = op.input("scale")
        factor = op.attrs.get("scale")
        if given:
            factor = given.producer and given.producer.attrs.get("value")
        return factor == 1 and not op.attrs.get("bias")
    x, out = op.input("x"), op.output("out")
    return op.kind in ("assign", "cast") and bool(x and out and x.dtype == out.dtype)


def _is_constant(value: Value, depth: int = 4) -> bool:
    """Stored, or a few steps from what is: runtimes compute that once, on loading."""
    op = value.producer
    if op is None or value.cell.persistable:
        return value.cell.persistable
    is_computed = depth > 0 and op.kind != "feed" and not op.blocks
    return is_computed and all(_is_constant(operand, depth - 1) for operand in op.operands())


class _NoMatchError(Exception):
    pass


class _Match:
    """Walks along tensors that nothing else reads, and collects the ops on the way."""

    def __init__(self, read_by: dict[Value, list[Op]], start: Op) -> None:
        self.read_by, self.ops = read_by, {start: None}

    def maybe_maker(self, op: Op, port: str, *kinds: str, readers: int = 1) -> Op | None:
        passed: list[Op] = []
        value = op.input(port)
        while value and (maker := value.producer) and len(self.read_by[value]) == readers:
            passed.append(maker)
            if not _is_identity(maker):
                return self._take(passed) if maker.kind in kinds else None
            value, readers = maker.input("x"), 1
        return None

    def maker(self, op: Op, port: str, *kinds: str, readers: int = 1) -> Op:
        if found := self.maybe_maker(op, port, *kinds, readers=readers):
            return found
        raise _NoMatchError

    def reader(self, op: Op, *kinds: str) -> Op:
        passed: list[Op] = []
        while (out := op.output("out")) and len(self.read_by[out]) == 1:
            passed.append(op := self.read_by[out][0])
            if not _is_identity(op):
                if op.kind in kinds:
                    return self._take(passed)
                break
        raise _NoMatchError

    def linear(self, add: Op) -> Op:
        """The matmul before the add of its bias."""
        matmul = self.maker(add, "x", *MATMULS)
        weight, bias = matmul.input("y"), add.input("y")
        if not (weight and bias and _is_constant(weight) and _is_constant(bias)):
            raise _NoMatchError
        if len(weight.shape or ()) != 2 or is_transposed(matmul):
            raise _NoMatchError
        return matmul

    def _take(self, passed: list[Op]) -> Op:
        self.ops.update(dict.fromkeys(passed))
        return passed[-1]


def is_transposed(matmul: Op) -> bool:
    return any(held for name, held in matmul.attrs.items() if name.startswith("trans"))


class Patterns:
    def __init__(self, program: Program) -> None:
        self.read_by, self._ops = readers(program), list(program.walk())

    def of_kind(self, *kinds: str) -> list[Op]:
        return [op for op in self._ops if op.kind in kinds]

    def attentions(self) -> Iterator[Attention]:
        for softmax in self.of_kind("softmax"):
            try:
                yield _attention(_Match(self.read_by, softmax), softmax)
            except _NoMatchError:
                continue

    def embedding_norms(self) -> Iterator[tuple[Op, ...]]:
        """Each layer norm of a sum of lookups, the norm first."""
        for norm in self.of_kind("layer_norm"):
            match = _Match(self.read_by, norm)
            try:
                adds = [match.maker(norm, "x", "add")]
                for add in adds:
                    terms = [match.maker(add, port, "add", "embedding") for port in ("x", "y")]
                    adds += [term for term in terms if term.kind == "add"]
            except _NoMatchError:
                continue
            yield tuple(match.ops)

    def linear_norms(self) -> Iterator[tuple[Op, ...]]:
        """Each layer norm of a linear layer plus a residual, the norm first."""
        for norm in self.of_kind("layer_norm"):
            for port in ("y", "x"):
                match = _Match(self.read_by, norm)
                try:
                    last = match.maker(match.maker(norm, "x", "add"), port, "add", "relu", "fc")
                    if last.kind == "relu":
                        last = match.maker(last, "x", "add", "fc")
                    if last.kind == "add":
                        match.linear(last)
                except _NoMatchError:
                    continue
                yield tuple(match.ops)
                break

    def norms_of_convolutions(self) -> Iterator[Op]:
        for norm in self.of_kind("batch_norm"):
            match = _Match(self.read_by, norm)
            if match.maybe_maker(match.maybe_maker(norm, "x", "add") or norm, "x", *_CONVOLUTIONS):
                yield norm

    def adds_to_convolutions(self) -> Iterator[Op]:
        for add in self.of_kind("add"):
            if _Match(self.read_by, add).maybe_maker(add, "x", *_CONVOLUTIONS):
                yield add

    def concats_of_transposes(self) -> Iterator[tuple[Op, ...]]:
        """Each concat of tensors that were transposed and flattened, as detectors' heads end."""
        for concat in self.of_kind("concat"):
            flats = [v.producer for v in concat.inputs.get("x", ()) if v.producer]
            match = _Match(self.read_by, concat)
            if flats and all(
                op.kind == "flatten" and match.maybe_maker(op, "x", "transpose") for op in flats
            ):
                yield (*match.ops, *flats)

    def is_added_to(self, op: Op) -> bool:
        try:
            _Match(self.read_by, op).reader(op, "add")
        except _NoMatchError:
            return False
        return True


def _attention(match: _Match, softmax: Op) -> Attention:
    mixing = match.reader(softmax, *MATMULS)
    match.reader(match.reader(mixing, "transpose"), "reshape")
    masking = match.maybe_maker(softmax, "x", "add")
    late = match.maybe_maker(masking or softmax, "x", "scale")
    scoring = match.maker(late or masking or softmax, "x", *MATMULS)
    early = match.maybe_maker(scoring, "x", "scale")
    if not (early or late or scoring.attrs.get("alpha", 1) != 1):
        raise _NoMatchError
    heads = [(early or scoring, "x"), (scoring, "y"), (mixing, "y")]
    if is_packed := match.maybe_maker(*heads[0], "slice") is not None:
        heads[1] = (match.maker(*heads[1], "transpose"), "x")
        slices = [match.maker(*head, "slice") for head in heads]
        splits = {match.maker(op, "input", "transpose", readers=3) for op in slices}
    else:
        splits = {match.maker(*head, "transpose") for head in heads}
    adds = [match.maker(match.maker(split, "x", "reshape"), "x", "add") for split in splits]
    if len({match.linear(add).input("x") for add in adds}) != 1:
        raise _NoMatchError
    return Attention(
        tuple(match.ops),
        is_packed,
        scales="queries" if early else "scores",
        has_mask=bool(masking),
        scoring=(scoring, late) if late else (scoring,),
    )
