"""Turn the facts that probe_desc.py found into the rows of desc.json."""

import re
from typing import Any

from kernels import Kernels
from pir_table import LEFT_OUT, kind_of

BOILERPLATE = re.compile(r"op_(role|role_var|namescope|callstack|device)$|with_quant|mkldnn|onednn")
Legacy = list[list[str]]


def snake_case(port: str) -> str:
    words = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", port)
    return words.lower().replace("x_shape", "xshape")


def tensor_forms(op_type: str, legacy: Legacy) -> dict[str, str]:
    """Ports that carry an attribute -> its name. A second form has a name of its own."""
    forms: dict[str, str] = {}
    for _, _, attr, port in (row for row in legacy if row[:2] == ["tensor", op_type]):
        forms[port] = snake_case(port) if attr in forms.values() else attr
    return forms


def merged(wheels: list[Any], first_only: list[str]) -> dict[str, Any]:
    """Each op with the ports and attributes of every wheel; the first decides a conflict."""
    ops: dict[str, Any] = {}
    for wheel in wheels:
        for op_type, op in wheel.items():
            known = ops.setdefault(op_type, op)
            if op_type in first_only:
                continue
            for side in ("inputs", "outputs"):
                known[side] = list(dict.fromkeys(known[side] + op[side]))
            known["attrs"] = {**op.get("attrs", {}), **known.get("attrs", {})}
    return ops


def port_names(op_type: str, legacy: Legacy, fixes: dict[str, Any], side: str) -> dict[str, str]:
    paddles = {row[3]: row[2] for row in legacy if row[:2] == ["arg", op_type]}
    return {**paddles, **tensor_forms(op_type, legacy), **fixes[side].get(op_type, {})}


def forward_row(op_type: str, op: Any, legacy: Legacy, fixes: dict[str, Any]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for side in ("inputs", "outputs"):
        names = port_names(op_type, legacy, fixes, side)
        ports = [*op[side], *fixes[side].get(op_type, ())]
        row[side] = {port: names.get(port, snake_case(port)) for port in ports}
    attrs = {name: op["attrs"][name] for name in sorted(op["attrs"])}
    names = port_names(op_type, legacy, fixes, "attrs")
    row["attrs"] = {attr: names[attr] for attr in attrs if names.get(attr, attr) != attr}
    row["attr_types"] = {attr: t for attr, t in attrs.items() if not BOILERPLATE.search(attr)}
    return row


def gradient_row(op_type: str, op: Any, forward: Any, fixes: dict[str, Any]) -> dict[str, Any]:
    names = {**forward["outputs"], **forward["inputs"]}

    def canonical(port: str) -> str:
        base, marker, _ = port.partition("@GRAD")
        return names.get(base, snake_case(base)) + ("_grad" if marker else "")

    row = {
        side: {**{port: canonical(port) for port in op[side]}, **fixes[side].get(op_type, {})}
        for side in ("inputs", "outputs")
    }
    return {**row, "attrs": forward["attrs"]}


def desc_table(
    wheels: list[Any], legacy: Legacy, kernels: Kernels, fixes: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    every_op = merged([*wheels, fixes["block_gradients"]], fixes["old_ports_only"])
    ops = {op_type: op for op_type, op in every_op.items() if not LEFT_OUT.search(op_type)}
    paddles = {row[1]: row[2] for row in legacy if row[0] == "op"}
    rows = {t: forward_row(t, op, legacy, fixes) for t, op in ops.items() if "forward" not in op}
    for op_type, op in ops.items():
        if op.get("forward") in rows:
            rows[op_type] = gradient_row(op_type, op, rows[op["forward"]], fixes)
    return {
        t: {"kind": kind_of(paddles.get(t, t), fixes["kinds"]), **row, **kernels.of_desc(t)}
        for t, row in rows.items()
    }
