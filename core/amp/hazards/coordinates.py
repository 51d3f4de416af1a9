"""Coordinates on their way to a sampler: a relative error of 2^-11 is a pixel in 2,048."""

from collections.abc import Iterator

from ...ir.model import Op, Value
from ..plan import Reason
from .survey import LONG, Findings, Survey
from .tracing import Need, traced

# The ports that say where to sample. The last kinds are custom ops of PaddleDetection.
_NORMALISED = {
    "grid_sample": ("grid",),
    "ms_deformable_attn": ("SamplingLocations", "sampling_locations"),
}
_BOXES = dict.fromkeys(
    (
        "roi_align",
        "roi_pool",
        "psroi_pool",
        "prroi_pool",
        "roi_align_rotated",
        "deformable_psroi_pooling",
        "roi_perspective_transform",
    ),
    ("boxes", "rois", "ROIs", "Rois"),
)
_STEPS = {"deformable_conv": ("offset",)}
# A sampler that is written out rounds its coordinates to integers, and looks those up.
_LOOKUPS = frozenset(
    """embedding gather gather_nd index_elementwise_get index_put index_sample index_select
    put_along_axis scatter scatter_nd_add take_along_axis""".split()  # noqa: SIM905
)
_INTEGERS = ("int32", "int64")


def coordinates(survey: Survey) -> Findings:
    needs = dict(_lookups(survey)) | dict(_samplers(survey))
    for sampler in dict.fromkeys(need.cause for need in needs.values()):
        if sampler.kind not in _LOOKUPS:
            text = f"it would round the coordinates at which it samples to {survey.dtype}"
            yield sampler, Reason("coordinates", text)
    for op, sampler in traced(survey, needs):
        text = f"it computes where {sampler.type} samples, which {survey.dtype} would shift"
        yield op, Reason("coordinates", text, sampler)


def _samplers(survey: Survey) -> Iterator[tuple[Value, Need]]:
    for op in survey.flow.ops:
        if ports := _NORMALISED.get(op.kind):
            image = op.input("x")
            sides = (image.shape or ())[2:] if image else ()
            span = max((side if side > 0 else LONG for side in sides), default=LONG)
            need = Need(span / 2, span, op)
        elif ports := _BOXES.get(op.kind):
            need = Need(1.0, LONG, op)
        elif ports := _STEPS.get(op.kind):
            need = Need(1.0, LONG, op, is_step=True)
        else:
            continue
        yield from ((node, need) for node in survey.nodes(op, *ports))


def _lookups(survey: Survey) -> Iterator[tuple[Value, Need]]:
    pending = [(v, op) for op in survey.ops if op.kind in _LOOKUPS for v in op.operands()]
    seen: set[Value] = set()
    while pending:
        index, lookup = pending.pop()
        maker: Op | None = index.producer
        if index.dtype in _INTEGERS and index not in seen and maker is not None:
            seen.add(index)
            pending.extend((value, lookup) for value in maker.operands())
            if maker.kind == "cast":
                yield from ((node, Need(1.0, LONG, lookup)) for node in survey.nodes(maker, "x"))
