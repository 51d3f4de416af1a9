"""Coordinates on their way to a sampler: a relative error of 2^-11 is a pixel in 2,048."""

from collections.abc import Iterator

from ...ir.model import Op, Value
from ..plan import Reason
from .forward_pass import INTEGERS, LONG, Findings, ForwardPass, kinds
from .tracing import Need, traced

_BOXES = kinds(
    """deformable_psroi_pooling prroi_pool psroi_pool roi_align roi_perspective_transform
    roi_pool"""
)
# A sampler that is written out rounds its coordinates to integers, and looks those up.
_LOOKUPS = kinds(
    """embedding gather gather_nd index_elementwise_get index_put index_sample index_select
    put_along_axis scatter scatter_nd_add take_along_axis"""
)


def coordinates(forward: ForwardPass) -> Findings:
    needs = dict(_lookups(forward)) | dict(_samplers(forward))
    for sampler in dict.fromkeys(need.cause for need in needs.values()):
        if sampler.kind not in _LOOKUPS:
            text = f"it would round the coordinates at which it samples to {forward.dtype}"
            yield sampler, Reason("coordinates", text)
    for op, sampler in traced(forward, needs):
        text = f"it computes where {sampler.type} samples, which {forward.dtype} would shift"
        yield op, Reason("coordinates", text, sampler)


def _samplers(forward: ForwardPass) -> Iterator[tuple[Value, Need]]:
    for op in forward.flow.ops:
        if op.kind == "grid_sample":
            image = op.input("x")
            sides = (image.shape or ())[2:] if image else ()
            span = max((side if side > 0 else LONG for side in sides), default=LONG)
            nodes, need = forward.nodes(op, "grid"), Need(span / 2, span, op)
        elif op.kind == "deformable_conv":
            nodes, need = forward.nodes(op, "offset"), Need(1.0, LONG, op, is_step=True)
        elif op.kind in _BOXES:
            nodes, need = forward.nodes(op, "boxes", "ro_is", "ROIs"), Need(1.0, LONG, op)
        else:
            continue
        yield from ((node, need) for node in nodes)


def _lookups(forward: ForwardPass) -> Iterator[tuple[Value, Need]]:
    pending = [(v, op) for op in forward.ops if op.kind in _LOOKUPS for v in op.operands()]
    seen: set[Value] = set()
    while pending:
        index, lookup = pending.pop()
        maker: Op | None = index.producer
        if index.dtype in INTEGERS and index not in seen and maker is not None:
            seen.add(index)
            pending.extend((value, lookup) for value in maker.operands())
            if maker.kind == "cast":
                yield from ((node, Need(1.0, LONG, lookup)) for node in forward.nodes(maker, "x"))
