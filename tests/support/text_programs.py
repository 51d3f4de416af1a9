"""Small programs written as Python text, built in either format.

x = feed([-1, 4])                       # or feed([-1], "int64")
w = weight([4, 4])                      # seeded; weight([4], 1e5) fills; weight([2], [1., 2.])
h = matmul(x, w)                        # operands in PIR's order; keywords are attributes
h = scale(h, scale=2.0)                 # a name may be written again
i = argmax(h, as_dtype="int64", as_shape=[-1])   # a result is otherwise like the first operand
while go:                               # so is `if go:`; the body overwrites outer names
    h = tanh(h)
fetch(h)
"""

import ast
import textwrap

import numpy as np

from ampify.core import ops
from ampify.core.formats.programs import parse_program, serialise_program
from ampify.core.formats.tensors import encode_tensor
from ampify.core.ir.build import Builder
from ampify.core.ir.model import Block, Cell, Program, Value

from .paths import SUFFIX

_BOOLEAN = {"less_than", "greater_than", "equal", "less_equal", "greater_equal", "logical_not"}
_DEFAULTS = {"softmax": {"axis": -1}, "concat": {"axis": 0}, "scale": {"scale": 1.0, "bias": 0.0}}


class _Parser:
    def __init__(self, format):
        self.program = Program(format)
        self.builder = Builder(self.program, scope="")
        self.names = {}
        self.weights = {}
        self.random = np.random.default_rng(0)

    def statements(self, statements):
        for statement in statements:
            if isinstance(statement, ast.While | ast.If):
                self.control_flow(statement)
            elif isinstance(statement, ast.Assign):
                target = statement.targets[0]
                targets = target.elts if isinstance(target, ast.Tuple) else [target]
                self.call(statement.value, [ast.unparse(t) for t in targets])
            else:
                self.call(statement.value, [])

    def control_flow(self, statement):
        kind = "while" if isinstance(statement, ast.While) else "if"
        cond, before = self.argument(statement.test), dict(self.names)
        stores = (n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", None), ast.Store))
        carried = sorted({ast.unparse(node) for node in stores} & before.keys())
        op = self.builder.op(kind, {}, cond=cond)
        op.blocks = [body := Block()]
        is_pir = self.program.format == "pir"
        if is_pir and kind == "while":
            op.inputs["x"] = [before[name] for name in carried]
            body.args = [self.redefine(name) for name in carried]
        with self.builder.into(body.ops):
            self.statements(statement.body)
            if is_pir:
                again = [self.argument(statement.test)] if kind == "while" else []
                self.builder.op("yield", {}, x=again + [self.names[name] for name in carried])
        self.names = before
        if is_pir and kind == "if":
            op.blocks = [*op.blocks, Block()]
            with self.builder.into(op.blocks[1].ops):
                copies = [self.builder.call("assign", x=before[name]) for name in carried]
                self.builder.op("yield", {}, x=copies)
        if is_pir:
            op.set_output("out", *map(self.redefine, carried))

    def redefine(self, name):
        return self.result(name, self.names[name].dtype, self.names[name].shape)

    def argument(self, node):
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) != "inf":
            return self.names[ast.unparse(node)]
        if isinstance(node, ast.List):
            return [self.argument(item) for item in node.elts]
        return eval(ast.unparse(node), {"inf": float("inf")})

    def result(self, name, dtype, shape):
        old = self.names.get(name)
        reuses = old is not None and self.program.format == "desc"
        self.names[name] = Value(old.cell if reuses else Cell(name), dtype, tuple(shape))
        return self.names[name]

    def call(self, node, targets):
        kind = node.func.id
        given = [self.argument(argument) for argument in node.args]
        keywords = {keyword.arg: self.argument(keyword.value) for keyword in node.keywords}
        if kind in ("feed", "weight"):
            getattr(self, kind)(targets[0], *given, **keywords)
        elif kind == "fetch":
            self.builder.fetch(given[0])
        else:
            self.op(kind, targets, given, _DEFAULTS.get(kind, {}) | keywords)

    def feed(self, name, shape, dtype="float32"):
        value = self.result(name, dtype, shape)
        if self.program.format == "pir":
            self.program.inputs.append(value)
        else:
            self.builder.op("feed", {"out": value}, col=len(self.program.body.ops))

    def weight(self, name, shape, fill=None, dtype="float32"):
        value = self.result(name, dtype, shape)
        value.cell.persistable = value.cell.is_parameter = True
        self.program.inputs.append(value)
        data = self.random.normal(0, 0.5, shape) if fill is None else np.resize(fill, shape)
        self.weights[name] = data.astype(dtype)

    def op(self, kind, targets, given, keywords):
        signature = ops.pir_signature(ops.pir_name(kind) or "")
        inputs = [port.name for port in signature.inputs] if signature else ["x"]
        outputs = [port.name for port in signature.outputs] if signature else ["out"]
        operands = {port: v for port, v in zip(inputs, given, strict=False) if v is not None}
        first = given[0] if given else None
        first = first[0] if isinstance(first, list) else first
        if kind in ("where", "embedding"):
            first = given[1]
        dtype = "bool" if kind in _BOOLEAN else first.dtype if first else "float32"
        dtype = keywords.pop("as_dtype", keywords.get("dtype", dtype))
        shape = keywords.pop("as_shape", keywords.get("shape", first.shape if first else [1]))
        if kind == "matmul":
            shape = (*first.shape[:-1], given[1].shape[-1])
        if kind == "full":
            keywords["dtype"] = dtype
        if kind == "cast" and self.program.format == "desc":
            keywords.setdefault("in_dtype", first.dtype)
        scope = keywords.pop("scope", "")
        values = [self.result(name, dtype, shape) for name in targets]
        is_list = signature and signature.outputs[0].variadic
        results = {outputs[0]: values} if is_list else dict(zip(outputs, values, strict=False))
        self.builder.op(kind, results, **operands, **keywords).scope = scope


def _parse(text, format):
    parser = _Parser(format)
    parser.statements(ast.parse(textwrap.dedent(text)).body)
    return parser


def program_of(text, format="desc"):
    """The program as ampify would read it from a file. PIR saves no names for its results."""
    return parse_program(serialise_program(_parse(text, format).program))


def save_model(text, format, folder):
    """Saves the program and its weights as an inference model, and returns the program's path."""
    parser = _parse(text, format)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"inference{SUFFIX[format]}"
    path.write_bytes(serialise_program(parser.program))
    if parser.weights:
        tensors = (encode_tensor(array) for _, array in sorted(parser.weights.items()))
        path.with_suffix(".pdiparams").write_bytes(b"".join(tensors))
    return path
