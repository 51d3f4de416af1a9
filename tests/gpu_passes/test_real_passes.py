"""Paddle Inference's own GPU passes, applied to conversions.

This runs under 3.3.1 for PIR, and under both wheels of 2.6.2 for ProgramDesc: only the GPU wheel
has the embedding pass, and only the CPU wheel runs the convolution passes without a device.
"""

import ctypes
import subprocess
import sys
from collections import Counter

import pytest

from ampify import core
from ampify.core.execution.gpu_passes import apply_gpu_passes
from ampify.core.execution.session import load_paddle
from ampify.core.formats.folders import load_program
from ampify.core.formats.programs import parse_program
from ampify.core.formats.weights import find_weights
from ampify.core.ir.dtypes import FP16
from ampify.core.targets import GPU
from ampify.core.targets.check import type_faults
from ampify.core.targets.pass_lists import default_passes
from ampify.core.verification.inference import graph_passes
from ampify.core.verification.inference.graph_passes import judge_gpu_passes
from ampify.core.verification.inference.running import SavedModel

from support.paths import ROOT

FUSED = ("multihead_matmul", "fused_embedding_eltwise_layernorm")
LEVELS = pytest.mark.parametrize("level", ["O1", "O2"])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    script = ROOT / "tests" / "support" / "fused_models.py"
    # Its folder stays off the search path, where support's modules would hide installed ones.
    launch = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    subprocess.run([sys.executable, "-c", launch, folder], check=True)
    return folder


def saved(folder, lender=None):
    path, program = load_program(folder)
    return SavedModel(path, find_weights(program, path) or saved(lender).weights)


def types_after_passes(model):
    result = apply_gpu_passes(model.path, model.weights)
    assert result.failure is None
    program = parse_program(result.program)
    assert [fault.describe({}) for fault in type_faults(program)] == []
    return Counter(op.type for op in program.walk())


@LEVELS
@pytest.mark.parametrize("no_params", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["ernie", "vit", "cnn"])
def test_a_conversion_is_well_typed_after_the_passes(
    models, tmp_path, name, dtype, no_params, level
):
    options = {"dtype": dtype, "level": level, "no_params": no_params}
    report = core.convert(models / name, tmp_path, **options).report
    before = types_after_passes(saved(models / name))
    after = types_after_passes(saved(tmp_path, models / name))
    if name == "cnn":
        assert report["contractions"]["low"] >= 5
    elif dtype == FP16:
        assert report["coverage"] == 1
        assert [after[type] for type in FUSED] == [before[type] for type in FUSED]
    fusable = {"ernie": 2, "vit": int(report["format"] == "pir"), "cnn": 0}
    assert before["multihead_matmul"] == fusable[name]


@LEVELS
def test_a_hazard_wins_over_a_fusion_and_both_commands_say_what_it_cost(models, tmp_path, level):
    report = core.convert(models / "huge_mask", tmp_path, level=level).report
    assert report["coverage"] == 1
    assert any("attention is no longer fused in 2 of 2" in text for text in report["warnings"])
    assert [f["fuses"] for f in report["fusions"] if f["pattern"] == "attention"] == [False, False]
    found = judge_gpu_passes(saved(models / "huge_mask"), saved(tmp_path))
    assert found.entry["fused_attentions"] == {"original": 2, "converted": 0}
    assert found.warnings
    assert not found.failures


@LEVELS
def test_an_attention_that_scales_its_scores_fuses_as_before(models, tmp_path, level):
    report = core.convert(models / "scaled_scores", tmp_path, level=level).report
    before = types_after_passes(saved(models / "scaled_scores"))["multihead_matmul"]
    assert types_after_passes(saved(tmp_path))["multihead_matmul"] == before
    assert before == (report["format"] == "desc") and not report["warnings"]


@pytest.mark.parametrize("options", [{}, {"no_params": True}, {"target": "cpu"}])
def test_layers_that_share_a_feed_survive_the_passes(models, tmp_path, options):
    core.convert(models / "experts", tmp_path, **options)
    assert types_after_passes(saved(tmp_path, models / "experts"))


@pytest.mark.parametrize("name", ["ernie", "cnn"])
def test_the_passes_do_break_a_conversion_that_ignores_them(models, tmp_path, monkeypatch, name):
    monkeypatch.setattr(GPU, "fusions", lambda *arguments: ())
    monkeypatch.setattr(GPU, "folds_batch_norm", lambda *arguments: False)
    core.convert(models / name, tmp_path, dtype="bfloat16", level="O2")
    assert judge_gpu_passes(saved(models / name), saved(tmp_path)).failures


def test_pieces_fuse_each_attention_once(models, tmp_path, monkeypatch):
    core.convert(models / "ernie", tmp_path)
    for format in ("desc", "pir"):
        monkeypatch.setitem(graph_passes._MOST_WHOLE, format, 0)
        monkeypatch.setitem(graph_passes._PIECE, format, 45)
    found = judge_gpu_passes(saved(models / "ernie"), saved(tmp_path))
    assert found.entry["fused_attentions"] == {"original": 2, "converted": 2}
    assert found.failures + found.warnings == []


def test_our_list_of_passes_is_the_wheel_s(models, tmp_path):
    class String(ctypes.Structure):
        _fields_ = (("text", ctypes.c_char_p), ("rest", ctypes.c_char * 24))

    core.convert(models / "cnn", tmp_path)
    _, program = load_program(tmp_path)
    name = {"desc": "kGpuLowerPrecisionPasses", "pir": "kPirGpuPasses"}[program.format]
    library = ctypes.CDLL(load_paddle().base.libpaddle.__file__)
    start, stop = (ctypes.c_size_t * 2).in_dll(library, f"_ZN6paddle{len(name)}{name}B5cxx11E")
    listed = (String * ((stop - start) // ctypes.sizeof(String))).from_address(start)
    assert default_passes(program) == [string.text.decode() for string in listed]
