"""Each op's ports, attributes and GPU kernels in both formats, read from the generated tables."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

Format = Literal["desc", "pir"]


class Port(NamedTuple):
    name: str
    variadic: bool = False
    optional: bool = False
    attribute: Literal["scalar", "intarray"] | None = None
    """Set for an operand that stands for an attribute, such as reshape's `shape`."""


class PirSignature(NamedTuple):
    name: str
    kind: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    attrs: Mapping[str, str]
    """Required attribute -> its serialised tag; an array's is `0.a_array:` and its elements'."""
    defaults: Mapping[str, object]
    inplace: Mapping[str, str]
    """Output port -> the input port whose storage it shares."""


class DescSignature(NamedTuple):
    """Maps go from ProgramDesc's names to the canonical ones, and are one-to-one."""

    type: str
    kind: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    attrs: Mapping[str, str]
    """Only the attributes that are renamed."""
    attr_types: Mapping[str, int]
    """ProgramDesc attribute name -> AttrType number. Empty for gradient ops."""


@cache
def table(name: str) -> dict[str, str]:
    """A table's rows, unparsed: a program uses a few dozen of a thousand."""
    lines = Path(__file__).with_name(f"{name}.json").read_text("utf-8").splitlines()
    return dict(line[1:].split('":', 1) for line in lines[1:-1])


@cache
def row(table_name: str, key: str) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(table(table_name).get(key, "{}").rstrip(","))
    return fields


def _port(text: str) -> Port:
    name, *marks = text.split()
    attribute: Literal["scalar", "intarray"] | None = (
        "scalar" if "scalar" in marks else "intarray" if "intarray" in marks else None
    )
    return Port(name, "variadic" in marks, "optional" in marks, attribute)


@cache
def pir_signature(name: str) -> PirSignature | None:
    """The op that a PIR file calls `name`, less its dialect prefix."""
    fields = row("pir", name)
    if not fields:
        return None
    return PirSignature(
        name,
        fields["kind"],
        tuple(map(_port, fields.get("inputs", ()))),
        tuple(map(_port, fields.get("outputs", ()))),
        *(fields.get(key, {}) for key in ("attrs", "defaults", "inplace")),
    )


@cache
def desc_signature(type: str) -> DescSignature | None:
    fields = row("desc", type)
    if not fields:
        return None
    maps = (fields.get(key, {}) for key in ("inputs", "outputs", "attrs", "attr_types"))
    return DescSignature(type, fields["kind"], *maps)


def pir_name(kind: str) -> str | None:
    """The PIR name to write for a new op of this kind."""
    return row("kinds", kind).get("pir")


def desc_type(kind: str) -> str | None:
    """The ProgramDesc type to write for a new op of this kind."""
    return row("kinds", kind).get("desc")


@cache
def has_kernel(native_name: str, format: Format, dtype: str) -> bool:
    """Whether the op has a GPU kernel for float16, bfloat16 or float32."""
    return dtype in row(format, native_name).get("kernels", ())


def needs_cudnn(native_name: str, format: Format, dtype: str) -> bool:
    """Whether cuDNN's is the op's only GPU kernel for this dtype."""
    return dtype in row(format, native_name).get("cudnn_only", ())
