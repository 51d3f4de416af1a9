"""Optimizers with master weights, on CPU kernels, which ignore them."""

from ..analysis.op_roles import is_optimizer
from ..ir.build import OPTIMIZE, Builder
from ..ir.model import Op, Program


def rewire_onto_masters(program: Program) -> None:
    """As the GPU kernels do: update the master weight, then round it into the parameter."""
    if not any(map(_has_masters, program.walk())):
        return
    builder = Builder(program, OPTIMIZE)
    for block in program.blocks():
        with builder.rewriting(block) as ops:
            for op in block.ops:
                ops.append(op)
                if _has_masters(op):
                    _rewire(builder, op)


def _has_masters(op: Op) -> bool:
    has_ports = op.inputs.get("master_param") and op.outputs.get("master_param_out")
    return is_optimizer(op) and bool(has_ports and op.attrs.get("multi_precision"))


def _rewire(builder: Builder, op: Op) -> None:
    parameters = op.outputs["param_out"]
    op.inputs["param"] = op.inputs.pop("master_param")
    op.outputs["param_out"] = op.outputs.pop("master_param_out")
    op.attrs["multi_precision"] = False
    for master, parameter in zip(op.outputs["param_out"], parameters, strict=True):
        builder.cast(master, str(parameter.dtype), out=parameter)
