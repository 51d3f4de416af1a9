"""What a program's outputs are, as far as the ops that make them show it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...errors import InputError, did_you_mean
from ...formats.tensors import Array
from ...ir.dataflow import upstream, with_blocks
from ...ir.model import Op, Program, Value
from ...ir.ports import compute_inputs, has_trait
from .answers import Metric, metric_named
from .goal import MetricChoice
from .measures import is_integer

SIGMOIDS = ("sigmoid", "hardsigmoid")
_NMS = frozenset(
    """generate_proposals locality_aware_nms matrix_nms multiclass_nms multiclass_nms2
    multiclass_nms3 nms retinanet_detection_output yolo_box_post""".split()  # noqa: SIM905
)
# These leave an output the kind of thing that it was.
_KEEPS_KIND = frozenset(
    """add assign batch_norm bicubic_interp bilinear_interp cast clip dropout flatten
    nearest_interp pixel_shuffle reshape scale slice squeeze unsqueeze""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Output:
    name: str
    shape: tuple[int, ...]
    is_float: bool
    # The last op that gives it its meaning.
    source: Op | None
    # Whether its rows come in the order of their scores, from an NMS or a top-k.
    follows_nms: bool
    follows_topk: bool

    @property
    def kind(self) -> str:
        return self.source.kind if self.source else ""


def outputs_of(program: Program, first: Sequence[Array]) -> list[Output]:
    """`first` is what one run gave, which settles the dimensions that the program leaves open."""
    outputs = []
    for (name, value), array in zip(program.fetches(), first, strict=True):
        kinds = {op.kind for op in with_blocks(upstream([value]))}
        shape, follows_nms = array.shape, bool(kinds & _NMS)
        if follows_nms and array.size <= 1 and value.shape and value.shape[-1] > 1:
            shape = value.shape  # the run found no box
        is_float = not is_integer(array)
        outputs.append(Output(name, shape, is_float, _source(value), follows_nms, "topk" in kinds))
    return outputs


def _source(value: Value) -> Op | None:
    while (op := value.producer) and op.kind in _KEEPS_KIND and compute_inputs(op):
        value = compute_inputs(op)[0]
    return op


def chosen_metrics(
    outputs: Sequence[Output], first: Sequence[Array], choices: Sequence[MetricChoice]
) -> list[Metric]:
    """A choice that names no output is for all those that it fits. The rest are inferred."""
    metrics = list(map(_inferred, outputs, first))
    names = [output.name for output in outputs]
    for name, metric in sorted(choices, key=lambda choice: choice.output is not None):
        places = [n for n, own in enumerate(names) if name in (None, own, str(n))]
        if not places:
            remedy = f"{did_you_mean(str(name), names)}The outputs are {', '.join(names)}."
            raise InputError(f"--metric names {name!r}, which is not an output.", remedy)
        fitting = [n for n in places if metric.fits(outputs[n].shape, outputs[n].is_float)]
        if not fitting:
            output = outputs[places[0]]
            raise InputError(
                f"--metric {metric} does not fit the output {output.name}, "
                f"which is {first[places[0]].dtype} {list(output.shape)}.",
                "Choose another, or leave --metric out.",
            )
        for place in fitting:
            metrics[place] = metric
    return metrics


def _inferred(output: Output, array: Array) -> Metric:
    shape, source = output.shape, output.source
    if not output.is_float or array.dtype.kind == "c":
        return metric_named("value")
    if len(shape) in (2, 3) and (
        (output.follows_nms and (4 <= shape[-1] <= 6 or output.kind in _NMS))
        or (output.follows_topk and shape[-1] == 6 and output.kind == "concat")
    ):
        return metric_named("boxes")
    is_single = not shape or shape[-1] == 1
    is_share = bool(array.size) and not ((array < 0) | (array > 1)).any()
    if output.kind in SIGMOIDS and is_share and (is_single or len(shape) != 2):
        return metric_named("mask")
    if source and output.kind in ("softmax", "log_softmax") and (result := source.output("out")):
        axis, rank = int(source.attrs.get("axis", -1)), len(result.shape or ())
        if rank == len(shape) > 1 and axis % rank != rank - 1:
            return metric_named("argmax", axis)
        return metric_named("value" if is_single else "argmax")
    if source and len(shape) == 4 and has_trait(source, "convolution"):
        # One or three channels are a picture, and any other number are classes.
        return metric_named("value") if shape[1] in (1, 3) else metric_named("argmax", 1)
    # Shares that do not add up to 1 are no classes, but such things as a table's cell corners.
    is_measure = is_share and output.kind == "while" and not np.allclose(array.sum(-1), 1, 1e-2)
    if is_single or is_measure or output.follows_nms or output.kind in ("box_coder", "yolo_box"):
        return metric_named("value")
    is_unit = array.size and np.allclose(np.linalg.norm(array, axis=-1), 1, atol=1e-3)
    if output.kind == "layer_norm" or (is_unit and array.min() < 0):
        return metric_named("cosine")
    return metric_named("argmax")
