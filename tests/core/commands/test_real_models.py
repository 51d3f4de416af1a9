"""Conversions of programs that other people saved, and of our own samples."""

import pytest

from ampify import core
from ampify.core.execution.deployed.predictor import STILL_LOADED
from ampify.core.formats.programs import read_program
from ampify.core.formats.weights import find_weights

from support.paths import CORPUS_INFERENCE, corpus_program
from support.snapshots import snapshot
from support.stand_ins import corpus_model


def load_in_paddle(path):
    """The feed and fetch names, as Paddle reads them from the files."""
    import paddle
    from paddle import inference

    program = read_program(path)
    if program.format == "pir":
        # The Predictor would look for CPU kernels already, and there are none in low precision.
        paddle.enable_static()
        with paddle.static.scope_guard(paddle.static.Scope()):
            prefix, executor = str(path.with_suffix("")), paddle.static.Executor()
            loaded, feeds, _ = paddle.static.load_inference_model(prefix, executor)
        ops = loaded.global_block().ops
        return feeds, [op.attrs()["name"] for op in ops if op.name() == "pd_op.fetch"]
    combined = find_weights(program, path).combined
    config = inference.Config(*([str(path), str(combined)] if combined else [str(path.parent)]))
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    config.disable_glog_info()
    predictor = inference.create_predictor(config)
    STILL_LOADED.append(predictor)
    return predictor.get_input_names(), predictor.get_output_names()


def without_reports(folder):
    return {name: data for name, data in snapshot(folder).items() if not name.startswith("report.")}


@pytest.mark.parametrize("name", CORPUS_INFERENCE)
def test_a_corpus_program_converts_loads_and_converts_no_further(name, tmp_path):
    path = corpus_model(name, tmp_path)
    original, names = core.inspect(path).report, load_in_paddle(path)
    for level in ("O1", "O2"):
        for dtype in ("float16", "bfloat16"):
            options = {"level": level, "dtype": dtype, "force": True}
            first = core.convert(path, tmp_path / "first", **options).output
            inspected = core.inspect(first)
            assert inspected.passed
            assert [inspected.report[k] for k in ("feeds", "fetches")] == [
                original["feeds"],
                original["fetches"],
            ]
            if dtype == "float16" and "quant" not in name:
                assert inspected.report["coverage"] >= 0.9
            assert load_in_paddle(first / path.name) == names
            second = core.convert(first, tmp_path / "second", **options).output
            assert without_reports(second) == without_reports(first)
            assert (second / "report.diff").read_text() == ""


@pytest.mark.parametrize(
    ("name", "paddles"), [("ocr_v2_cls", 2), ("ocr_v3_det", 6), ("ocr_v2_rec_en_crnn", 6)]
)
def test_o2_leaves_no_more_casts_than_paddles_converter(name, paddles):
    report = core.convert(corpus_program(name), level="O2", dry_run=True).report
    assert len(report["casts"]) <= paddles
