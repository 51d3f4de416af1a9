"""What says where to sample stays fp32, and what is sampled does not."""

import numpy as np

from support.converting import convert_text

SAMPLE = """
    g = reshape(p, shape=[1, 1, 32, 2])
    image = feed([1, 1, 4, 2000])
    s = grid_sample(image, g, mode="bilinear", padding_mode="zeros", align_corners=True,
        as_shape=[1, 1, 1, 32])
    v = weight([32, 4])
    y = matmul(s, v)
"""
OFFSET = "x = feed([32, 4])\nw = weight([4, 2])\no = matmul(x, w)\n"


def test_a_layer_that_computes_the_grid_stays_fp32(check):
    result = check(f"{OFFSET}p = tanh(o){SAMPLE}")
    assert result.reasons("matmul") == ["coordinates", "white-list"]
    assert result.reasons("tanh") == ["coordinates"]


def test_a_layer_that_computes_a_short_step_from_a_base_is_lowered(check):
    step = "d = scale(o, scale=0.001)\nbase = weight([32, 2], [0.9, -0.7, 0.31])\np = add(base, d)"
    result = check(OFFSET + step + SAMPLE)
    assert result.report["coverage"] == 1
    assert result.reasons("add") == ["coordinates"]


def test_a_small_branch_for_the_grid_is_kept_whole(check):
    result = check(f"{OFFSET}u = weight([2, 2])\nh = matmul(o, u)\np = tanh(h){SAMPLE}")
    assert result.reasons("matmul") == ["coordinates", "coordinates", "white-list"]


def test_a_model_that_only_computes_a_grid_keeps_just_its_last_layer(format, tmp_path):
    sample = "\n".join(map(str.strip, SAMPLE.split("\n")[:-3]))
    text = f"{OFFSET}u = weight([2, 2])\np = matmul(o, u){sample}\nfetch(s)"
    assert convert_text(text, format, tmp_path).reasons("matmul") == ["white-list", "coordinates"]


def test_a_sampler_that_is_written_out_is_seen(check):
    result = check(f"""
        {OFFSET}
        share = sigmoid(o)
        place = scale(share, scale=2900.0)
        whole = cast(place, dtype="int64")
        index = reshape(whole, shape=[64])
        table = weight([3000, 4])
        rows = index_select(table, index, axis=0, as_shape=[64, 4])
        v = weight([4, 4])
        y = matmul(rows, v)
    """)
    assert result.reasons("matmul") == ["coordinates", "white-list"]


def test_the_boxes_of_an_roi_op_stay_fp32(check):
    text = """
        x = feed([8, 4])
        w = weight([4, 4])
        o = matmul(x, w)
        corner = weight([4], [1500.0, 0.0, 1510.0, 3.0])
        boxes = add(o, corner)
        image = feed([1, 1, 4, 2000])
        count = feed([1], "int32")
        s = roi_align(image, boxes, count, pooled_height=2, pooled_width=2, spatial_scale=1.0,
            sampling_ratio=2, aligned=True, as_shape=[8, 1, 2, 2])
        v = weight([2, 4])
        y = matmul(s, v)
    """
    result = check(text, count=np.array([8]))
    assert result.reasons("add") == ["coordinates"]
    assert result.report["coverage"] == 1
