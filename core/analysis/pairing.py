"""Finds each gradient op's forward op, which no file records, by following the gradients."""

from collections import defaultdict
from functools import cached_property
from itertools import islice

from ..ir.model import Op, Value
from ..ir.ports import is_gradient
from ..ops import spec
from .op_roles import Seed

# The ordinary op that Paddle writes as the gradient of each of these.
_WRITTEN_AS = {
    "scale": "scale",
    "cast": "cast",
    "assign": "assign",
    "split": "concat",
    "split_with_num": "concat",
}
# Keeps the search linear where thousands of ops share every operand.
_MOST_CANDIDATES = 16


def origin(value: Value) -> Value:
    """The value itself, or the one of which ampify made it a copy."""
    while (op := value.producer) and op.added and op.kind == "cast" and op.inputs.get("x"):
        value = op.inputs["x"][0]
    return value


class Pairing:
    """`forward_of` holds the pairs, and `primal` the value that each gradient is a gradient of."""

    def __init__(self, forward: list[Op], backward: list[Op], seeds: list[Seed]) -> None:
        self.forward_of: dict[Op, Op] = {}
        self.primal: dict[Value, Value] = {seed.value: origin(seed.loss) for seed in seeds}
        self._forward = forward
        self._named = {v.name: v for op in forward for v in (*op.operands(), *op.results())}
        for op in backward:
            if is_gradient(op):
                self._gradient_op(op)
            else:
                self._ordinary_op(op)
            for value in op.results():
                name, mark, _ = value.name.rpartition("@GRAD")
                if mark and name in self._named:
                    self.primal.setdefault(value, origin(self._named[name]))

    @cached_property
    def _touching(self) -> dict[tuple[str, Value], list[Op]]:
        """The forward ops of each kind that read or write each value."""
        found: dict[tuple[str, Value], list[Op]] = defaultdict(list)
        for op in self._forward:
            for value in dict.fromkeys((*op.operands(), *op.results())):
                found[op.kind, origin(value)].append(op)
        return found

    def _gradient_op(self, op: Op) -> None:
        known = spec(op.kind)
        kind = (known and known.forward) or op.kind.removesuffix("_grad")
        partner = self._maker_of_primal(op, kind) or self._sharing_operands(op, kind)
        if partner:
            self.forward_of[op] = partner
        for port, gradients in op.outputs.items():
            primals = (partner or op).inputs.get(port.removesuffix("_grad"), ())
            self.primal.update(zip(gradients, map(origin, primals), strict=False))

    def _maker_of_primal(self, op: Op, kind: str) -> Op | None:
        makers = (self.primal[v].producer for v in op.operands() if v in self.primal)
        return next((maker for maker in makers if maker and maker.kind == kind), None)

    def _sharing_operands(self, op: Op, kind: str) -> Op | None:
        shared = [
            origin(value)
            for port, values in op.inputs.items()
            if not port.endswith("_grad")
            for value in values
            if (kind, origin(value)) in self._touching
        ]
        fewest = min((self._touching[kind, value] for value in shared), key=len, default=[])
        for candidate in islice(reversed(fewest), _MOST_CANDIDATES):
            if {*map(origin, candidate.operands()), *candidate.results()}.issuperset(shared):
                return candidate
        return None

    def _ordinary_op(self, op: Op) -> None:
        primals = [self.primal[value] for value in op.operands() if value in self.primal]
        out = op.output("out")
        if not primals or out is None:
            return
        maker = primals[0].producer
        if op.added or op.kind in ("add_n", "grad_add"):
            self.primal[out] = primals[0]
        elif maker and _WRITTEN_AS.get(maker.kind) == op.kind and maker.inputs.get("x"):
            self.primal[out] = origin(maker.inputs["x"][0])
            if op.kind != "cast":
                self.forward_of[op] = maker
