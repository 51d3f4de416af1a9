"""Anchors, box decoding, non-maximum suppression and the pooling of regions.

A box is `x1, y1, x2, y2`. Where boxes are not `normalized`, Paddle counts both edges as pixels.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ir.dtypes import FP32
from .graph import INT64, LAST, Call, Graph, Tensor, Translations

DETECTION_OPS = Translations()

_NEVER = float(np.finfo(FP32).min)


@dataclass(frozen=True, eq=False)
class _Term:
    """A tensor with operators, so that a formula reads as one. Numbers take the tensor's dtype."""

    graph: Graph
    tensor: Tensor

    def apply(self, op_type: str, *others: Any, **attrs: Any) -> "_Term":
        operands = map(self._operand, others)
        return _Term(self.graph, self.graph.node(op_type, self.tensor, *operands, **attrs))

    def _operand(self, given: Any) -> Tensor:
        if isinstance(given, _Term):
            return given.tensor
        return given if isinstance(given, Tensor) else self.graph.constant(given, self.tensor.dtype)

    def __add__(self, other: Any) -> "_Term":
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> "_Term":
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> "_Term":
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> "_Term":
        """Integers are rounded toward zero."""
        return self.apply("Div", other)

    def __gt__(self, other: Any) -> "_Term":
        return self.apply("Greater", other, dtype="bool")

    def __lt__(self, other: Any) -> "_Term":
        return self.apply("Less", other, dtype="bool")

    def __and__(self, other: "_Term") -> "_Term":
        return self.apply("And", other)

    def __invert__(self) -> "_Term":
        return self.apply("Not")

    def equals(self, other: Any) -> "_Term":
        return self.apply("Equal", other, dtype="bool")

    def where(self, condition: "_Term", otherwise: float) -> "_Term":
        return condition.apply("Where", self, self._operand(otherwise), dtype=self.tensor.dtype)

    def cast(self, dtype: str) -> "_Term":
        return _Term(self.graph, self.graph.cast(self.tensor, dtype))

    def unsqueeze(self, *axes: int) -> "_Term":
        return _Term(self.graph, self.graph.unsqueeze(self.tensor, axes))

    def reshape(self, *sizes: "_Term | int") -> "_Term":
        parts = [size.tensor if isinstance(size, _Term) else size for size in sizes]
        return self.apply("Reshape", self.graph.integers(parts))

    def part(self, start: int, end: int = LAST, axis: int = -1) -> "_Term":
        return self.apply("Slice", *(self.graph.constant([n]) for n in (start, end, axis)))

    def total(self, axis: int) -> "_Term":
        return self.apply("ReduceSum", self.graph.constant([axis]), keepdims=False)

    def size(self, axis: int) -> "_Term":
        """As a vector of one."""
        return _Term(self.graph, self.graph.shape(self.tensor, axis, axis + 1))

    def counting(self) -> "_Term":
        """0, 1, 2 and so on, below this size."""
        zero, one = self.graph.constant(0), self.graph.constant(1)
        return _Term(self.graph, zero).apply("Range", self.reshape(), one)

    def top(self, count: "_Term", largest: bool = True) -> tuple["_Term", "_Term"]:
        """The values and their places along the last axis, in order."""
        made = [self.graph.new_tensor("TopK", dtype) for dtype in (self.tensor.dtype, INT64)]
        self.graph.add("TopK", [self.tensor, count.tensor], made, largest=largest)
        return _Term(self.graph, made[0]), _Term(self.graph, made[1])

    def true_places(self) -> "_Term":
        """A row for each true element, with a column for each axis."""
        return self.apply("NonZero", dtype=INT64).apply("Transpose", perm=[1, 0])


def _term(call: Call, port: str) -> _Term:
    return _Term(call.graph, call[port])


def _joined(first: _Term, *more: _Term) -> _Term:
    return first.apply("Concat", *more, axis=-1)


def _grid(height: _Term, width: _Term) -> _Term:
    """Each cell's column and row: [height, width, 2]."""
    columns = width.counting().cast(FP32).unsqueeze(0, 2) * [1, 0]
    return columns + height.counting().cast(FP32).unsqueeze(1, 2) * [0, 1]


def _edge(call: Call, attribute: str = "normalized") -> int:
    return 0 if call.attr(attribute, True) else 1


@DETECTION_OPS.of("prior_box")
def _prior_box(graph: Graph, call: Call) -> dict[str, list[Tensor]]:
    features, image = _term(call, "input"), _term(call, "image")
    height, width = features.size(2), features.size(3)
    extent = _joined(image.size(3), image.size(2)).cast(FP32)
    steps = [call.attr("step_w", 0), call.attr("step_h", 0)]
    step = steps if all(steps) else extent / _joined(width, height).cast(FP32)
    centres = ((_grid(height, width) + call.attr("offset", 0.5)) * step).unsqueeze(2)
    halves = np.array(_prior_sizes(call)) / 2
    boxes = _joined((centres - halves) / extent, (centres + halves) / extent)
    if call.attr("clip", True):
        boxes = boxes.apply("Clip", 0, 1)
    variances = graph.constant(call.attr("variances"), FP32)
    return {
        "out": [boxes.tensor],
        "var": [graph.node("Expand", variances, graph.shape(boxes.tensor))],
    }


def _prior_sizes(call: Call) -> list[tuple[float, float]]:
    """The width and height of each box at one cell."""
    ratios = [1.0]
    for ratio in call.attr("aspect_ratios", ()):
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if call.attr("flip", True) else [ratio]
    sizes, max_sizes = [], call.attr("max_sizes", ())
    for place, least in enumerate(call.attr("min_sizes")):
        own = [(least * math.sqrt(ratio), least / math.sqrt(ratio)) for ratio in ratios]
        if max_sizes:
            side = math.sqrt(least * max_sizes[place])
            own.insert(1 if call.attr("min_max_aspect_ratios_order") else len(own), (side, side))
        sizes += own
    return sizes


@DETECTION_OPS.of("box_coder")
def _box_coder(graph: Graph, call: Call) -> dict[str, list[Tensor]]:
    if call.attr("code_type") != "decode_center_size":
        raise call.refusal("encoding, which is for training")
    axis, edge = call.attr("axis", 0), _edge(call, "box_normalized")
    priors, offsets = _term(call, "prior_box").unsqueeze(axis), _term(call, "target_box")
    if call.get("prior_box_var"):
        offsets *= _term(call, "prior_box_var").unsqueeze(axis)
    elif variance := call.attr("variance"):
        offsets *= variance
    prior_sizes = priors.part(2) - priors.part(0, 2) + edge
    centres = priors.part(0, 2) + prior_sizes * (offsets.part(0, 2) + 0.5)
    halves = offsets.part(2).apply("Exp") * prior_sizes / 2
    return {"output_box": [_joined(centres - halves, centres + halves - edge).tensor]}


@DETECTION_OPS.of("yolo_box")
def _yolo_box(graph: Graph, call: Call) -> dict[str, list[Tensor]]:
    x, classes = _term(call, "x"), call.attr("class_num")
    anchors = np.reshape(call.attr("anchors"), (-1, 1, 1, 2))
    count, height, width = len(anchors), x.size(2), x.size(3)

    def by_anchor(channels: _Term) -> _Term:
        """[images, anchors, height, width, fields]"""
        return channels.reshape(0, count, -1, height, width).apply(
            "Transpose", perm=[0, 1, 3, 4, 2]
        )

    fields = by_anchor(x.part(count, axis=1) if call.attr("iou_aware") else x)
    confidence = fields.part(4, 5).apply("Sigmoid")
    if call.attr("iou_aware"):
        overlap = by_anchor(x.part(0, count, axis=1)).apply("Sigmoid")
        factor = call.attr("iou_aware_factor", 0.5)
        confidence = confidence.apply("Pow", 1 - factor) * overlap.apply("Pow", factor)
    size = _term(call, "img_size").cast(FP32)
    extent = _joined(size.part(1), size.part(0, 1)).unsqueeze(1, 2, 3)
    cell, scale = extent / _joined(width, height).cast(FP32), call.attr("scale_x_y", 1.0)
    within = fields.part(0, 2).apply("Sigmoid") * scale - (scale - 1) / 2
    centres = (within + _grid(height, width)) * cell
    halves = (
        fields.part(2, 4).apply("Exp") * (anchors / call.attr("downsample_ratio", 32) / 2) * cell
    )
    low, high = centres - halves, centres + halves
    if call.attr("clip_bbox", True):
        low, high = low.apply("Max", 0), high.apply("Min", extent - 1)
    is_kept = ~(confidence < call.attr("conf_thresh"))
    scores = fields.part(5).apply("Sigmoid") * confidence
    return {
        "boxes": [_joined(low, high).where(is_kept, 0).reshape(0, -1, 4).tensor],
        "scores": [scores.where(is_kept, 0).reshape(0, -1, classes).tensor],
    }


@DETECTION_OPS.of("nms")
def _nms(graph: Graph, call: Call) -> Tensor:
    """Its boxes come best first."""
    boxes = _term(call, "x")
    scores = (boxes.size(0) - boxes.size(0).counting()).cast(FP32).unsqueeze(0, 1)
    operands = (scores, boxes.size(0), [call.attr("threshold")])
    found = boxes.unsqueeze(0).apply("NonMaxSuppression", *operands, dtype=INT64)
    return found.part(2).reshape(-1).tensor


def _candidates(call: Call) -> tuple[_Term, _Term]:
    """The boxes, [images, boxes, 4], and the foreground scores, [images, classes, boxes]."""
    boxes, scores = (
        _term(call, "bboxes" if call.get("bboxes") else "b_boxes"),
        _term(call, "scores"),
    )
    if call.rank("scores") != 3:
        raise call.refusal("boxes of their own for each class")
    if any(v.shape and v.shape[-1] > 4 for v in call.op.inputs.get("bboxes", ())):
        raise call.refusal("polygons")
    if (background := call.attr("background_label", 0)) >= 0:
        scores = scores.where(~scores.size(1).counting().equals(background).unsqueeze(1), _NEVER)
    return boxes, scores


def _at_most(count: _Term, limit: int) -> _Term:
    """A limit of -1 is none."""
    return count if limit < 0 else count.apply("Min", limit)


@DETECTION_OPS.of("multiclass_nms", "multiclass_nms2", "multiclass_nms3")
def _multiclass_nms(graph: Graph, call: Call) -> dict[str, list[Tensor]]:
    overlap = call.attr("nms_threshold", 0.3)
    if call.attr("nms_eta", 1) < 1 and overlap > 0.5:
        raise call.refusal("a threshold that adapts")
    boxes, scores = _candidates(call)
    if (top_k := call.attr("nms_top_k")) >= 0:
        best, places = scores.top(_at_most(scores.size(2), top_k))
        blank = _Term(graph, graph.constant(_NEVER, FP32)).apply(
            "Expand", graph.shape(scores.tensor)
        )
        scores = blank.apply("ScatterElements", places, best, axis=2)
    most = _at_most(scores.size(2), call.attr("keep_top_k"))
    operands = (scores, most, [overlap], [call.attr("score_threshold")])
    grown = boxes + [0, 0, _edge(call), _edge(call)]  # noqa: RUF005
    found = grown.apply("NonMaxSuppression", *operands, dtype=INT64)
    return _detections(call, boxes, found, scores.apply("GatherND", found), scores.size(1))


@DETECTION_OPS.of("matrix_nms")
def _matrix_nms(graph: Graph, call: Call) -> dict[str, list[Tensor]]:
    """Lowers each box's score by its overlaps with the better ones of its class."""
    boxes, scores = _candidates(call)
    threshold = call.attr("score_threshold")
    longest = (scores > threshold).cast(INT64).total(2).apply("ReduceMax", keepdims=False)
    count = _at_most(longest.reshape(1), call.attr("nms_top_k")).apply("Max", 1)
    best, places = scores.top(count)
    ranked = boxes.apply("GatherND", places.unsqueeze(3), batch_dims=1)
    ranks = count.counting()
    is_better = ranks.unsqueeze(0) < ranks.unsqueeze(1)
    overlaps = _overlaps(ranked, _edge(call)).where(is_better, 0)
    worst = overlaps.apply("ReduceMax", axes=[3], keepdims=False).unsqueeze(2)
    if call.attr("use_gaussian"):
        decays = ((worst * worst - overlaps * overlaps) * call.attr("gaussian_sigma", 2)).apply(
            "Exp"
        )
    else:
        decays = (overlaps - 1) / (worst - 1)
    decays = decays.where(is_better & (overlaps > worst), 1)
    decayed = best * decays.apply("ReduceMin", axes=[3], keepdims=False)
    kept = ((best > threshold) & (decayed > call.attr("post_threshold", 0))).true_places()
    found = _joined(kept.part(0, 2), places.apply("GatherND", kept).unsqueeze(1))
    return _detections(call, boxes, found, decayed.apply("GatherND", kept), classes=None)


def _overlaps(boxes: _Term, edge: int) -> _Term:
    """The intersection over union of each pair: [..., n, n] for [..., n, 4]."""

    def area(low: _Term, high: _Term) -> _Term:
        sides = (high - low + edge).where(~(high < low), 0)
        return sides.apply("ReduceProd", axes=[-1], keepdims=False)

    low, high = boxes.part(0, 2), boxes.part(2)
    shared = area(
        low.unsqueeze(-2).apply("Max", low.unsqueeze(-3)),
        high.unsqueeze(-2).apply("Min", high.unsqueeze(-3)),
    )
    own = area(low, high)
    return (shared / (own.unsqueeze(-1) + own.unsqueeze(-2) - shared)).where(shared > 0, 0)


def _detections(
    call: Call, boxes: _Term, found: _Term, scores: _Term, classes: _Term | None
) -> dict[str, list[Tensor]]:
    """An NMS's results, from rows of `image, class, box` and their scores.

    Each image keeps its best. They are in the order of image, of class if the number of `classes`
    is given, and of score.
    """
    images = boxes.size(0).counting()

    def picked(rows: _Term) -> tuple[_Term, _Term]:
        return found.apply("Gather", rows), scores.apply("Gather", rows)

    def in_image() -> _Term:
        return found.part(0, 1).equals(images).cast(INT64)

    found, scores = picked(scores.top(scores.size(0))[1])
    if (keep_top_k := call.attr("keep_top_k")) >= 0:
        marks = in_image()
        ranks = (marks.apply("CumSum", 0) * marks).total(1)
        found, scores = picked((ranks < keep_top_k + 1).true_places().reshape(-1))
    groups, count = found.part(0, 1), scores.size(0)
    if classes:
        groups = groups * classes + found.part(1, 2)
    found, scores = picked((groups.reshape(-1) * count + count.counting()).top(count, False)[1])
    index = found.part(0, 1) * boxes.size(1) + found.part(2)
    corners = boxes.reshape(-1, 4).apply("Gather", index.reshape(-1))
    rows = _joined(found.part(1, 2).cast(scores.tensor.dtype), scores.unsqueeze(1), corners)
    counts = [in_image().total(0).cast("int32").tensor]
    return {
        "out": [rows.tensor],
        "index": [index.cast("int32").tensor],
        "nms_rois_num": counts,
        "roisnum": counts,
    }


@DETECTION_OPS.of("roi_align")
def _roi_align(graph: Graph, call: Call) -> Tensor:
    if not call.get("boxes_num"):
        raise call.refusal("boxes in a LoD tensor")
    boxes, ends = _term(call, "boxes"), _term(call, "boxes_num").cast(INT64).apply("CumSum", 0)
    images = (~(boxes.size(0).counting().unsqueeze(1) < ends)).cast(INT64).total(1)
    return graph.node(
        "RoiAlign",
        call["x"],
        boxes.tensor,
        images.tensor,
        output_height=call.attr("pooled_height"),
        output_width=call.attr("pooled_width"),
        spatial_scale=float(call.attr("spatial_scale", 1)),
        sampling_ratio=max(call.attr("sampling_ratio", -1), 0),
        coordinate_transformation_mode="half_pixel"
        if call.attr("aligned")
        else "output_half_pixel",
    )


@DETECTION_OPS.of("affine_grid")
def _affine_grid(graph: Graph, call: Call) -> Tensor:
    if call.shape("input")[1] == 3:
        raise call.refusal("a volume")
    theta, shape = _term(call, "input"), _Term(graph, call.integers("output_shape"))
    height, width = shape.part(2, 3), shape.part(3, 4)
    cells, extent = _grid(height, width), _joined(width, height).cast(FP32)
    if call.attr("align_corners", True):
        points = cells * 2 / (extent - 1).apply("Max", 1) - 1
    else:
        points = (cells * 2 + 1) / extent - 1
    rows = theta.apply("Transpose", perm=[0, 2, 1]).unsqueeze(1)
    moved = points.cast(theta.tensor.dtype).apply("MatMul", rows.part(0, 2, axis=2))
    return (moved + rows.part(2, axis=2)).tensor
