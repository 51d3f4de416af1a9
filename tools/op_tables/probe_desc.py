"""Run by any Paddle wheel: write its ProgramDesc ops and its GPU kernels to a JSON file."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from paddle.base import core
from paddle.base.proto import framework_pb2

GPU_BACKENDS = ("GPU", "GPUDNN", "KPS")
EXTRA_TYPES = {float: 1, str: 2, bool: 6}
PLACEHOLDERS = {0: 0, 1: 0.0, 2: "", 6: False, 9: 0}  # by AttrType; lists get [0]


def extra_attrs(op_type: str) -> dict[str, int]:
    """Attributes outside the proto, such as use_cudnn, where the default's type tells theirs."""
    defaults = core.get_op_extra_attrs(op_type).items()
    return {name: EXTRA_TYPES[type(v)] for name, v in defaults if type(v) in EXTRA_TYPES}


def forward_op(proto: Any) -> dict[str, Any]:
    return {
        "inputs": [port.name for port in proto.inputs],
        "outputs": [port.name for port in proto.outputs],
        "attrs": {attr.name: attr.type for attr in proto.attrs},
    }


def gradient_ops(op_type: str, op: dict[str, Any]) -> dict[str, Any]:
    """Gradient ops have no proto, so ask for the gradient of an op with every port filled."""
    program = core.ProgramDesc()
    block = program.block(0)
    desc = block.append_op()
    desc.set_type(op_type)
    for side, connect in (("inputs", desc.set_input), ("outputs", desc.set_output)):
        for port in op[side]:
            block.var(f"{side}.{port}".encode()).set_type(core.VarDesc.VarType(7))
            connect(port, [f"{side}.{port}"])
    defaults = core.get_op_attrs_default_value(op_type.encode())
    for name, attr_type in op["attrs"].items():
        if name not in defaults:
            desc._set_attr(name, PLACEHOLDERS.get(attr_type, [0]))
    # This fills in the defaults. A placeholder may be out of range, but few makers read one.
    with contextlib.suppress(Exception):
        desc.check_attrs()
    try:
        gradients, _ = core.get_grad_op_desc(desc, set(), [])
    except Exception:
        return {}
    return {
        grad.type(): {
            "inputs": sorted(grad.input_names()),
            "outputs": sorted(grad.output_names()),
            "forward": op_type,
        }
        for grad in gradients
    }


def desc_ops() -> dict[str, Any]:
    protos = [framework_pb2.OpProto.FromString(bytes(text)) for text in core.get_all_op_protos()]
    ops = {proto.type: forward_op(proto) for proto in protos}
    for op_type, op in sorted(ops.items()):
        has_block = 8 in op["attrs"].values()
        if core.has_non_empty_grad_op_maker(op_type) and not has_block:
            for name, gradient in gradient_ops(op_type, op).items():
                if name not in ops or name == f"{op_type}_grad":
                    ops[name] = gradient
    for proto in protos:
        if "attrs" in ops[proto.type]:
            ops[proto.type]["attrs"] |= extra_attrs(proto.type)
    for op_type, op in ops.items():
        op["kernel"] = core._get_phi_kernel_name(op_type)
    return ops


def gpu_kernels() -> dict[str, list[list[str]]]:
    """Kernel name -> (backend, dtype) pairs."""
    kernels = {}
    for name, keys in core._get_registered_phi_kernels("all").items():
        fields = [key.strip("()").split(", ") for key in keys]
        kernels[name] = [[key[0], key[-1]] for key in fields if key[0] in GPU_BACKENDS]
    return kernels


if __name__ == "__main__":
    found = {
        "ops": desc_ops(),
        "kernels": gpu_kernels(),
        "fluid_kernels": core._get_all_register_op_kernels("fluid"),
    }
    Path(sys.argv[1]).write_text(json.dumps(found))
