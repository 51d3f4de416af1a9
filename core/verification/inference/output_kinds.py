"""What a program's outputs are, as far as the ops that make them show it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...errors import InputError, did_you_mean
from ...formats.tensors import Array
from ...ir.dataflow import upstream, with_blocks
from ...ir.model import Op, Program, Value
from ...ir.ports import compute_inputs, has_trait
from .answers import Metric, MetricChoice, are_probabilities, metric_named
from .measures import is_integer

SIGMOIDS = ("sigmoid", "hardsigmoid")
_NMS = frozenset(
    """generate_proposals locality_aware_nms matrix_nms multiclass_nms multiclass_nms2
    multiclass_nms3 nms retinanet_detection_output yolo_box_post""".split()  # noqa: SIM905
)
# A model with these reads pictures or text, and its two probabilities are classes, not a click's.
_PERCEPTION = frozenset({"conv2d", "depthwise_conv2d", "layer_norm", "rnn"})
# A row with this many sigmoids is taken for a list of candidates.
_LEAST_CANDIDATES = 16
# The share of its steps at which a model's top class must be the same, to be taken for a blank.
_BLANK_SHARE = 0.4
_LEAST_ALPHABET = 11  # the digits and a blank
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
    # The kinds of all the ops that it comes from.
    ancestors: frozenset[str]
    # Whether the program takes one image, and gives only this.
    reads_image: bool

    @property
    def kind(self) -> str:
        return self.source.kind if self.source else ""

    @property
    def follows_nms(self) -> bool:
        return bool(self.ancestors & _NMS)

    @property
    def follows_topk(self) -> bool:
        return "topk" in self.ancestors

    @property
    def looks_up_ids(self) -> bool:
        return any("embedding" in kind for kind in self.ancestors)


def outputs_of(program: Program, first: Sequence[Array]) -> list[Output]:
    """`first` is what one run gave, which settles the dimensions that the program leaves open."""
    ranks = [len(feed.shape or ()) for feed in program.feeds() if feed.is_float]
    reads_image = ranks == [4] and len(first) == 1
    outputs = []
    for (name, value), array in zip(program.fetches(), first, strict=True):
        kinds = frozenset(op.kind for op in with_blocks(upstream([value])))
        shape = array.shape
        if kinds & _NMS and array.size <= 1 and value.shape and value.shape[-1] > 1:
            shape = value.shape  # the run found no box
        outputs.append(
            Output(name, shape, not is_integer(array), source_of(value), kinds, reads_image)
        )
    return outputs


def source_of(value: Value) -> Op | None:
    """The last op that gives an output its meaning."""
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
    if special := _ctc(output, array) or _order(output, array):
        return special
    is_single = not shape or shape[-1] == 1
    is_share = are_probabilities(array)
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


def _ctc(output: Output, array: Array) -> Metric | None:
    """For a recogniser: one linear layer gives the classes at all the steps of a line at once."""
    head = output.source
    if head and output.kind in ("softmax", "log_softmax"):
        if head.attrs.get("axis", -1) not in (-1, 2):
            return None
        head = source_of(compute_inputs(head)[0])
    is_linear = head and has_trait(head, "contraction") and not has_trait(head, "convolution")
    if not (is_linear and array.ndim == 3 and array.size and array.shape[1] > 1):
        return None
    # An autoregressive decoder has no blank, and neither has a tagger of tokens.
    if array.shape[2] <= 2 or output.looks_up_ids or "while" in output.ancestors:
        return None
    tops = array.argmax(-1)
    at_first, at_last = (tops == 0).mean(), (tops == array.shape[2] - 1).mean()
    has_alphabet = output.reads_image or array.shape[2] >= _LEAST_ALPHABET
    if has_alphabet and max(at_first, at_last) >= _BLANK_SHARE:
        return metric_named("ctc", 0 if at_first >= at_last else -1)
    return metric_named("ctc") if output.reads_image else None


def _order(output: Output, array: Array) -> Metric | None:
    """For a ranker: a score for each of several candidates."""
    shape = output.shape
    if output.follows_nms or not 0 < len(shape) <= 3 or array.size < 2:
        return None
    is_softmax = output.kind in ("softmax", "log_softmax")
    if len(shape) == 1 or shape[-1] == 1:
        return None if is_softmax else metric_named("order")
    if len(shape) != 2 or not are_probabilities(array):
        return None
    if output.kind in SIGMOIDS and shape[1] >= _LEAST_CANDIDATES:
        return metric_named("order")
    # Click models give the chances of no click and of a click, or one chance for each task.
    is_click_model = output.looks_up_ids and not output.ancestors & _PERCEPTION
    if is_click_model and shape[0] > 1 and (shape[1] == 2 or output.kind in SIGMOIDS):
        return metric_named("order", 0)
    return None
