"""What Paddle Inference's default GPU passes fuse: 2.6.2's for ProgramDesc, 3.3.1's for PIR."""

from collections.abc import Callable, Iterator

from ..ir.dtypes import BF16
from ..ir.model import Format, Op, Program
from .patterns import MATMULS, Attention, Patterns, is_transposed
from .target import Fusion

_ATTENTION, _EMBEDDINGS = "attention", "summed embeddings with layer norm"
_LINEAR_NORM = "fc with layer norm"
_NEEDS_FP32_WEIGHTS = "a ProgramDesc gets that pass only with float32 weights, as with --no-params"


def gpu_fusions(program: Program, dtype: str, stores_low: bool) -> Iterator[Fusion]:
    patterns = Patterns(program)
    yield from _OF_FORMAT[program.format](patterns, dtype, stores_low)
    for ops in patterns.concats_of_transposes():
        obstacle = _becomes("fusion_transpose_flatten_concat", dtype)
        yield Fusion("transpose, flatten and concat", ops, obstacle=obstacle)
    if dtype != BF16:
        return
    for add in patterns.adds_to_convolutions():
        # fused_conv2d_add_act has no bfloat16 kernel, and is made only where the bias comes second.
        yield Fusion("convolution with bias", (add,), is_avoided_by_swap=True)
    for norm in patterns.norms_of_convolutions():
        obstacle = f"Paddle Inference would fold it into a {dtype} filter, which it cannot"
        yield Fusion("convolution with batch norm", (norm,), obstacle=obstacle)


def _becomes(type: str, dtype: str) -> str:
    return f"Paddle Inference turns it into {type}, which has no {dtype} GPU kernel"


def _unless_bfloat(type: str, dtype: str) -> str | None:
    return _becomes(type, dtype) if dtype == BF16 else None


def _norm_ports(ops: tuple[Op, ...]) -> frozenset[tuple[Op, str]]:
    return frozenset((ops[0], port) for port in ("scale", "bias"))


def _form(attention: Attention) -> tuple[bool, str]:
    return attention.is_packed, attention.scales


def _has_plain_factor(op: Op) -> bool:
    return not (op.input("scale") or op.attrs.get("bias"))


def _of_desc(patterns: Patterns, dtype: str, stores_low: bool) -> Iterator[Fusion]:
    for found in patterns.attentions():
        if found.is_packed or not found.has_mask:
            continue
        if found.scales == "queries":
            yield Fusion(_ATTENTION, found.ops, obstacle=_unless_bfloat("multihead_matmul", dtype))
        elif dtype != BF16 and all(map(_has_plain_factor, found.scoring)):
            # The pass for this form is not among those that a program with low weights gets.
            yield Fusion(_ATTENTION, found.ops, scaled_late=found.scoring if stores_low else ())
    for ops in patterns.embedding_norms():
        obstacle = _unless_bfloat("fused_embedding_eltwise_layernorm", dtype)
        yield Fusion(_EMBEDDINGS, ops, _norm_ports(ops), obstacle)
    for ops in patterns.linear_norms():
        obstacle = _unless_bfloat("fused_fc_elementwise_layernorm", dtype)
        waived = _NEEDS_FP32_WEIGHTS if stores_low else None
        yield Fusion(_LINEAR_NORM, ops, _norm_ports(ops), obstacle, waived)
    if dtype == BF16:
        yield from _bfloat_of_desc(patterns)


def _bfloat_of_desc(patterns: Patterns) -> Iterator[Fusion]:
    for op in patterns.of_kind(*MATMULS):
        weight = op.input("y")
        # A weight with other readers may come through a cast, and is then no weight to Paddle.
        becomes_mul = op.kind == "matmul_with_flatten" or (
            weight is not None
            and weight.cell.persistable
            and len(weight.shape or ()) == 2
            and len(op.inputs["x"][0].shape or ()) >= 2
            and patterns.read_by[weight] == [op]
            and not is_transposed(op)
        )
        if not becomes_mul:
            yield Fusion("matmul", (op,), obstacle=_becomes("the old matmul", BF16))
        elif patterns.is_added_to(op):
            yield Fusion("fc", (op,), obstacle=_becomes("fc", BF16))


def _of_pir(patterns: Patterns, dtype: str, stores_low: bool) -> Iterator[Fusion]:
    for found in patterns.attentions():
        is_vit = _form(found) == (True, "scores") and not found.has_mask
        if is_vit or _form(found) == (False, "queries"):
            yield Fusion(_ATTENTION, found.ops, obstacle=_unless_bfloat("multihead_matmul", dtype))
    if dtype != BF16:  # which these passes leave alone
        for name, matches in (
            (_EMBEDDINGS, patterns.embedding_norms()),
            (_LINEAR_NORM, patterns.linear_norms()),
        ):
            yield from (Fusion(name, ops, _norm_ports(ops)) for ops in matches)


_OF_FORMAT: dict[Format, Callable[[Patterns, str, bool], Iterator[Fusion]]] = {
    "desc": _of_desc,
    "pir": _of_pir,
}
