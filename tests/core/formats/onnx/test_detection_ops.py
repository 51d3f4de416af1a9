"""Each detection op, exported and run in ONNX Runtime and OpenVINO, against Paddle's kernel."""

import numpy as np
import pytest

from ampify.core.execution.deployed import OnnxRuntime, OpenVinoCpu
from ampify.core.execution.executor import Executor
from ampify.core.formats.folders import load_program
from ampify.core.formats.weights import require_weights

from support.text_programs import save_model

RANDOM = np.random.default_rng(0)
CORNERS = RANDOM.uniform(0, 60, (2, 40, 2))
BOXES = np.concatenate([CORNERS, CORNERS + RANDOM.uniform(15, 40, (2, 40, 2))], -1)
ARRAYS = {
    "boxes": BOXES,
    "scores": RANDOM.random((2, 3, 40)),
    "priors": BOXES[0],
    "variances": RANDOM.uniform(0.1, 0.3, (40, 4)),
    "offsets": RANDOM.normal(size=(40, 40, 4)),
    "head": RANDOM.normal(size=(2, 16, 5, 7)),
    "image": np.zeros((2, 3, 50, 84)),
    "theta": RANDOM.normal(size=(2, 2, 3)),
    "sizes": np.int32([[100, 150], [80, 60]]),
    "counts": np.int32([15, 25]),
}
NMS = "a, b, c = multiclass_nms3(boxes, scores, as_shape=[-1, 6], "
MATRIX = "a, b, c = matrix_nms(boxes, scores, as_shape=[-1, 6], "
PRIOR = "a, b = prior_box(head, image, variances=[0.1, 0.1, 0.2, 0.2], min_sizes=[8.0, 20.0], "
DECODE = "a = box_coder(priors, {}, offsets, code_type='decode_center_size', as_shape=[-1, -1, 4], "
YOLO = "a, b = yolo_box(head, sizes, anchors=[10, 13, 33, 23], as_shape=[-1, -1, -1], "
ROIS = "a = roi_align(head, priors, counts, pooled_height=2, pooled_width=3, spatial_scale=0.06, "
CALLS = [
    NMS + "score_threshold=0.2, nms_top_k=20, keep_top_k=12, normalized=False)",
    NMS + "score_threshold=0.1, nms_top_k=-1, keep_top_k=-1, background_label=-1)",
    NMS + "score_threshold=2.0, nms_top_k=100, keep_top_k=100)",
    MATRIX + "score_threshold=0.2, post_threshold=0.3, nms_top_k=20, keep_top_k=12)",
    MATRIX + "score_threshold=0.1, nms_top_k=-1, keep_top_k=-1, use_gaussian=True, "
    "background_label=-1, normalized=False)",
    MATRIX + "score_threshold=2.0, nms_top_k=100, keep_top_k=100)",
    "a = nms(priors, threshold=0.3, as_dtype='int64', as_shape=[-1])",
    PRIOR + "aspect_ratios=[1.0, 2.0], max_sizes=[15.0, 30.0])",
    PRIOR + "aspect_ratios=[3.0], max_sizes=[15.0, 30.0], flip=False, clip=False, step_w=8.0, "
    "step_h=9.0, offset=0.3, min_max_aspect_ratios_order=True)",
    DECODE.format("variances") + "box_normalized=False)",
    DECODE.format(None) + "axis=1, variance=[0.1, 0.1, 0.2, 0.2])",
    YOLO + "class_num=3, conf_thresh=0.4, scale_x_y=1.05)",
    YOLO + "class_num=2, conf_thresh=0.4, iou_aware=True, iou_aware_factor=0.4, clip_bbox=False)",
    ROIS + "aligned=True)",
    ROIS + "sampling_ratio=2)",
    "a = affine_grid(theta, output_shape=[2, 1, 4, 5], as_shape=[2, 4, 5, 2])",
    "a = affine_grid(theta, output_shape=[2, 1, 4, 5], align_corners=False, as_shape=[2, 4, 5, 2])",
]


@pytest.mark.parametrize("format", ["desc", "pir"])
@pytest.mark.parametrize("call", CALLS)
def test_it_gives_what_paddle_gives(call, format, tmp_path):
    used = {name: a for name, a in ARRAYS.items() if f"({name}," in call or f" {name}," in call}
    feeds = {name: a.astype("float32") if a.dtype.kind == "f" else a for name, a in used.items()}
    lines = [f"{name} = feed({list(a.shape)}, '{a.dtype}')" for name, a in feeds.items()]
    lines += [call, *(f"fetch({name})" for name in call.partition(" = ")[0].split(", "))]
    path, program = load_program(save_model("\n".join(lines), format, tmp_path))
    if "nms(" in call or "nms3(" in call:
        for (_, value), shape in zip(program.fetches()[1:], [(-1, 1), (-1,)], strict=False):
            value.dtype, value.shape = "int32", shape
    weights = require_weights(program, path)
    expected = Executor().load(program, weights).run(feeds)
    # OpenVINO gets a PIR program through ONNX.
    for runtime in [OnnxRuntime()] if format == "desc" else [OnnxRuntime(), OpenVinoCpu()]:
        for got, wanted in zip(runtime.load(program, weights).run(feeds), expected, strict=True):
            assert got.shape == wanted.shape or got.size == wanted.size == 0
            np.testing.assert_allclose(got.ravel(), wanted.ravel(), rtol=1e-4, atol=1e-4)
