"""Takes merged optimizers apart, since their parameters may live on different servers."""

from ...ir.build import Builder
from ...ir.model import Op, Program

_PLAIN = {"merged_adam": "adam", "merged_momentum": "momentum"}
_LISTS = ("regularization_method", "regularization_coeff")


def unmerge_optimizers(program: Program) -> None:
    builder = Builder(program)
    with builder.rewriting(program.body) as ops:
        for op in program.body.ops:
            if op.kind in _PLAIN and op.inputs.get("param"):
                builder.scope = op.scope
                for position in range(len(op.inputs["param"])):
                    _add_part(builder, op, position)
            else:
                ops.append(op)


def _add_part(builder: Builder, op: Op, position: int) -> None:
    inputs, outputs = (
        {port: values[position % len(values)] for port, values in ports.items() if values}
        for ports in (op.inputs, op.outputs)
    )
    attrs = {n: v for n, v in op.attrs.items() if n not in (*_LISTS, "op_role_var", "struct_name")}
    attrs |= {name: op.attrs[name][position] for name in _LISTS if op.attrs.get(name)}
    builder.op(_PLAIN[op.kind], outputs, **attrs | inputs)
