import pytest

from ampify import core
from ampify.core.targets import GPU, target_named, target_of
from ampify.core.targets.check import type_faults

from support.converting import convert_text
from support.in_process import in_process  # noqa: F401
from support.paths import CORPUS_INFERENCE, SAMPLES
from support.stand_ins import corpus_model
from support.text_programs import program_of

CNNS = ("_det", "_cls", "_crnn", "_nms", "mobile_rec")
LINEAR = """
    x = feed([-1, 4])
    w = weight([4, 4])
    b = weight([4])
    h = matmul(x, w)
    y = add(h, b)
    fetch(y)
"""
TIED = """
    ids = feed([-1, 8], "int64")
    table = weight([20000, 64])
    e = embedding(ids, table, as_shape=[-1, 8, 64], padding_idx=-1, sparse=False)
    n = softmax(e)
    y = matmul(n, table, transpose_y=True)
    fetch(y)
"""


def said(conversion, key, words):
    return any(words in text for text in conversion.report[key])


@pytest.mark.parametrize("name", ["gpu", "cpu", "onnx"])
def test_a_program_names_its_target_with_no_other_file(name, format, tmp_path):
    conversion = convert_text(LINEAR.replace("4", "64"), format, tmp_path, target=name)
    for file in ("report.json", "ampify.toml"):
        (conversion.path.parent / file).unlink()
    assert conversion.report["target"] == core.inspect(conversion.path).report["target"] == name
    assert core.inspect(conversion.path, target="GPU").report["target"] == "gpu"


def test_a_folder_names_the_target_of_a_program_that_gained_no_op(tmp_path):
    conversion = convert_text(LINEAR, "desc", tmp_path, target="onnx", level="O0")
    assert target_of(conversion.program, conversion.path.parent) is target_named("onnx")
    assert target_of(conversion.program) is GPU


def test_a_bfloat16_linear_layer_stays_float32_where_it_would_become_fc(format, tmp_path):
    conversion = convert_text(LINEAR, format, tmp_path, dtype="bfloat16")
    if format == "desc":
        assert conversion.reasons("matmul") == ["no-kernel"]
    else:
        assert conversion.precisions("matmul") == ["bfloat16"]
        assert said(conversion, "notes", "compute capability 8.0")


def test_an_op_that_reads_only_a_shape_gets_a_dtype_that_it_has_a_kernel_for(format, tmp_path):
    reading = """
    empty = is_empty(h, as_dtype="bool")
    count = numel(h, as_dtype="int64")
    fetch(empty)
    fetch(count)
    """
    conversion = convert_text(LINEAR + reading, format, tmp_path)
    assert conversion.ops("is_empty")[0].input("x").dtype == "float32"
    assert conversion.ops("numel")[0].input("x").dtype == "float16"


def test_the_type_checker_knows_that_too():
    program = program_of('x = feed([4], "float16")\ne = is_empty(x, as_dtype="bool")\nfetch(e)')
    assert [fault.op.kind for fault in type_faults(program)] == ["is_empty"]


def test_a_tied_embedding_is_stored_low_and_never_cast_whole(format, tmp_path):
    conversion = convert_text(TIED, format, tmp_path)
    assert conversion.stored("table") == "float16"
    assert "table" not in {cast["tensor"] for cast in conversion.report["casts"]}
    assert not conversion.report["warnings"]


def test_a_large_weight_that_must_be_cast_on_every_run_is_warned_of(tmp_path):
    conversion = convert_text(TIED, "desc", tmp_path, black_list="embedding")
    assert said(conversion, "warnings", "5 MB of weights, such as table, are cast on every run")


def test_a_cast_that_tensorrt_would_delete_is_warned_of_if_it_guards_a_large_value(
    format, tmp_path
):
    large = LINEAR.replace("add(h, b)", "scale(h, scale=1e6)")
    conversion = convert_text(large, format, tmp_path)
    assert said(conversion, "warnings", "Paddle-TensorRT") == (format == "desc")
    assert not convert_text(LINEAR, format, tmp_path).report["warnings"]


def test_verify_fails_what_the_real_passes_would_break(tmp_path, monkeypatch):
    original = SAMPLES / "cnn" / "desc"
    sound = core.verify(original, core.convert(original, tmp_path / "a", dtype="bfloat16").output)
    assert sound.passed
    assert "conv_elementwise_add_fuse_pass" in sound.report["gpu_passes"]["applied"]
    monkeypatch.setattr(GPU, "fusions", lambda *arguments: ())
    broken = core.verify(original, core.convert(original, tmp_path / "b", dtype="bfloat16").output)
    assert any("fused_conv2d_add_act runs in bfloat16" in text for text in broken.failures)


@pytest.mark.parametrize("name", [n for n in CORPUS_INFERENCE if n.endswith(CNNS)])
def test_a_real_cnn_keeps_its_coverage_in_bfloat16(name, tmp_path):
    result = core.convert(corpus_model(name, tmp_path), dtype="bfloat16", dry_run=True)
    assert result.report["coverage"] >= 0.9
