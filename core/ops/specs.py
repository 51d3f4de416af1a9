"""How each kind of op behaves in low precision, read from the hand-kept tables."""

import sys
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .signatures import desc_signature, desc_type, pir_name, pir_signature, row, table

Category = Literal[
    "white", "neutral", "black", "unbounded", "loss", "fp32", "quantize", "optimizer", "structure"
]


class OpSpec(NamedTuple):
    """Every float port that is neither fp32 nor free has the op's one compute dtype."""

    kind: str
    category: Category
    forward: str | None
    """For a gradient kind, its forward kind."""
    fp32_ports: frozenset[str]
    """Ports that stay fp32 when the op runs in low precision."""
    free_ports: frozenset[str]
    """Ports whose dtype does not depend on the op's precision, and that are never cast."""
    dtype_attr: str | None
    """The attribute that names the result's dtype."""
    constants: tuple[str, ...]
    """Attributes and scalar operands whose value ends up in the compute dtype."""
    traits: frozenset[str]
    shape_ports: frozenset[str] = frozenset()
    """The free ports that take any dtype at no cost. The others keep their original dtype."""


@cache
def hand_kept(name: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text("utf-8"))


@cache
def _groups(file: str, section: str) -> dict[str, frozenset[str]]:
    return {name: frozenset(kinds.split()) for name, kinds in hand_kept(file)[section].items()}


def _groups_of(kind: str, file: str, section: str) -> list[str]:
    return [name for name, kinds in _groups(file, section).items() if kind in kinds]


def _ports(kind: str, role: str) -> frozenset[str]:
    """The ports with this role: those listed by hand, and those that the signatures show."""
    listed = hand_kept("ports")[role].get(kind, "").split()
    return frozenset([*listed, *row("kinds", kind).get(role, ())])


def _shape_ports(kind: str) -> frozenset[str]:
    return _ports(kind, "shape") | (_ports(kind, "free") & {"xshape"})


def _optimizer_state(kind: str) -> frozenset[str]:
    """Learning rate, moments and master weights; nothing for an op that updates no parameter."""
    ports: set[str] = set()
    if pir := pir_signature(pir_name(kind) or ""):
        ports.update(port.name for port in pir.inputs + pir.outputs)
    if desc := desc_signature(desc_type(kind) or ""):
        ports.update(desc.inputs.values(), desc.outputs.values())
    if "param_out" not in ports:
        return frozenset()
    return frozenset(ports - {"param", "grad", "param_out", "skip_update"} - _ports(kind, "free"))


def _forward_spec(kind: str, category: Any) -> OpSpec:
    state = _optimizer_state(kind) if category == "optimizer" else frozenset()
    return OpSpec(
        kind,
        category,
        forward=None,
        fp32_ports=_ports(kind, "fp32") | state,
        free_ports=_ports(kind, "free") | _shape_ports(kind),
        shape_ports=_shape_ports(kind),
        dtype_attr=next(iter(_groups_of(kind, "ports", "dtype_attr")), None),
        constants=tuple(hand_kept("ports")["constants"].get(kind, "").split()),
        traits=frozenset(_groups_of(kind, "classes", "traits")),
    )


def _gradient_spec(kind: str, forward: OpSpec) -> OpSpec:
    def inherited(ports: frozenset[str], role: str) -> frozenset[str]:
        return ports | {f"{port}_grad" for port in ports} | _ports(kind, role)

    return forward._replace(
        kind=kind,
        forward=forward.kind,
        fp32_ports=inherited(forward.fp32_ports, "fp32"),
        free_ports=inherited(forward.free_ports, "free"),
        shape_ports=forward.shape_ports | _shape_ports(kind),
        dtype_attr=None,
    )


@cache
def spec(kind: str) -> OpSpec | None:
    """What is known of a kind, or None for an unknown op, which stays fp32."""
    if categories := _groups_of(kind, "classes", "categories"):
        return _forward_spec(kind, categories[0])
    forward_kind = hand_kept("classes")["gradients"].get(kind, kind.removesuffix("_grad"))
    forward = spec(forward_kind) if forward_kind != kind else None
    if forward is None or forward.forward is not None:
        return None
    return _gradient_spec(kind, forward)


@cache
def known_names() -> frozenset[str]:
    """Every kind, ProgramDesc type and PIR name."""
    classed = _groups("classes", "categories").values()
    return frozenset(table("kinds")).union(table("desc"), table("pir"), *classed)
