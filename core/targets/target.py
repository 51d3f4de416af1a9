"""What one runtime runs: its kernels, its port rules and the patterns that it fuses."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cache

from msgspec import Struct

from ..ir.model import ADDED_SCOPE, Format, Op, Program
from ..ir.ports import PortRole, role


class Fusion(Struct, frozen=True, eq=False):
    """Ops that the runtime replaces with one, and that must therefore share a precision."""

    # As a report names it, such as "attention".
    name: str
    ops: tuple[Op, ...]
    # Ports that are fp32 on their own op, and that the fused op reads in its compute dtype.
    low_ports: frozenset[tuple[Op, str]] = frozenset()
    # Why the fused op cannot run in the low dtype, if it cannot.
    obstacle: str | None = None
    # Why the runtime fuses the original but not a conversion, whatever its ops' precision.
    waived: str | None = None
    # One commutative op that must not be fused if low, and is not once its operands are swapped.
    is_avoided_by_swap: bool = False
    # An attention's matmul of queries by keys, and the `scale` after it if there is one. With low
    # weights the runtime fuses them only if their factor is applied to the queries instead.
    scaled_late: tuple[Op, ...] = ()


class Target(ABC):
    """The planner, the rewrite and the type checker ask this, and assume no runtime."""

    # The word after --target.
    name: str
    # What the output is for, as the summary says it.
    runtime: str
    # If not, a conversion changes only how the weights are stored.
    computes_low = True

    @property
    def scope(self) -> str:
        """The name scope of the ops that a conversion adds, by which a program names its target."""
        return f"{ADDED_SCOPE}{self.name}/"

    @abstractmethod
    def missing_kernel(self, op: Op, format: Format, dtype: str) -> str | None:
        """What the runtime lacks to run the op in `dtype`, such as "GPU kernel"."""

    def reads_shape(self, op: Op, format: Format, dtype: str) -> bool:
        """Whether an op that looks only at its operand's shape takes an operand of `dtype`."""
        return True

    def switches(self, op: Op, format: Format, dtype: str) -> Mapping[str, str]:
        """The op's attributes that are false and must be true in `dtype`, each with the reason."""
        return {}

    @staticmethod
    @cache
    def role(kind: str, port: str) -> PortRole:
        """How the port's dtype depends on the precision of an op of that kind."""
        return role(kind, port)

    def takes_either(self, op: Op, port: str) -> bool:
        """Whether a port whose role is fp32 may also have the op's low dtype."""
        return False

    def fusions(self, program: Program, dtype: str, stores_low: bool) -> Iterable[Fusion]:
        """The patterns that the runtime fuses in an inference program. They may share ops."""
        return ()

    def folds_batch_norm(self, format: Format, dtype: str) -> bool:
        """Whether batch norms are folded into their convolutions before the plan is made."""
        return False

    def deletes_casts(self, format: Format, dtype: str) -> str | None:
        """A mode of the runtime that deletes the casts between fp32 and `dtype`, if it has one."""
        return None

    def exported_file(self, program: Program) -> str | None:
        """The name of the file that the runtime loads, unless it reads the program's own."""
        return None

    def notes(self, program: Program) -> Iterable[str]:
        """What whoever deploys the converted `program` should know."""
        return ()

    def warnings(self, program: Program) -> Iterable[str]:
        return ()
