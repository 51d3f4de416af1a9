"""A damaged file converts, or is refused in words. Each finding has a test of its own elsewhere."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ampify import core
from ampify.core.passes import pipeline

from support.damage import JSON_VALUES, damaged_bytes, damaged_json, damaged_program, fuzzing
from support.paths import SAMPLES, SUFFIX, training_programs


@contextmanager
def copy_with(path, data):
    """A copy of the file's folder, in which the file holds `data`."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(path.parent, Path(scratch, "in")) / path.name
        copy.write_bytes(data)
        yield copy, Path(scratch, "out")


def assert_whole_or_refused(model, output, **options):
    try:
        # The input may be ill-typed already, which convert's own check has to find.
        with patch.object(pipeline, "CHECKS", []):
            result = core.convert(model, output, **options)
    except (core.InputError, core.CheckError) as error:
        assert error.remedy
        assert not output.exists()
    else:
        assert not result.passed or core.inspect(output).report["type_faults"] == []


@pytest.mark.parametrize("sample", ["loop", "transformer"])
@fuzzing
@given(data=st.data())
def test_a_damaged_inference_program(sample, format, data):
    path = SAMPLES / sample / format / f"inference{SUFFIX[format]}"
    with copy_with(path, data.draw(damaged_program(path.read_bytes()))) as (model, output):
        assert_whole_or_refused(model, output, level="O2")


@pytest.mark.parametrize("options", [{"level": "O2"}, {"servers": 2, "min_block_size": 64}])
@fuzzing
@given(data=st.data())
def test_a_damaged_training_program(options, format, data):
    main, startup = training_programs("sgd_sparse_clip", format)
    path = data.draw(st.sampled_from([main, main, startup]))
    with copy_with(path, data.draw(damaged_program(path.read_bytes()))) as (copy, output):
        folder = copy.parent
        assert_whole_or_refused(
            folder / main.name, output, startup=folder / startup.name, **options
        )


def test_a_loss_gradient_of_no_known_type_is_refused():
    main, startup = training_programs("sgd_sparse_clip", "pir")
    data = main.read_bytes().replace(b'{"%":31,"TT":{"#":"0.t_dtensor"', b'{"%":31,"TT":{"#":"?"')
    with copy_with(main, data) as (copy, output), pytest.raises(core.InputError, match="no floats"):
        core.convert(copy, output, startup=startup)


@fuzzing
@given(data=st.data())
def test_damaged_weights(data):
    path = SAMPLES / "loop" / "desc" / "inference.pdiparams"
    whole = path.read_bytes()
    with copy_with(path, data.draw(damaged_bytes(whole[:48])) + whole[48:]) as (copy, output):
        assert_whole_or_refused(copy.parent, output)


CONFIG = b"""\
level = "O2"
white_list = ["softmax"]
min_coverage = 0.5
[[region]]
ops = "1-3"
vars = ["conv*"]
scope = "net"
level = "O0"
"""
KEYS = (
    "level dtype promote black_list black_vars max_casts region servers trainer_memory lr_schedule"
)


@fuzzing
@given(damaged_bytes(CONFIG))
def test_a_damaged_config(text):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "c.toml").write_bytes(text)
        model, output = SAMPLES / "cnn" / "desc", Path(scratch, "out")
        assert_whole_or_refused(model, output, config=Path(scratch, "c.toml"))


@fuzzing
@given(st.dictionaries(st.sampled_from(KEYS.split()), st.sampled_from(JSON_VALUES), max_size=2))
def test_options_of_any_type(options):
    with tempfile.TemporaryDirectory() as scratch:
        assert_whole_or_refused(SAMPLES / "cnn" / "desc", Path(scratch, "out"), **options)


@fuzzing
@given(data=st.data())
def test_a_damaged_report_does_not_stop_inspect(data):
    with tempfile.TemporaryDirectory() as scratch:
        report = core.convert(SAMPLES / "cnn" / "desc", Path(scratch, "out")).output / "report.json"
        report.write_bytes(data.draw(damaged_json(report.read_bytes())))
        assert core.inspect(report.parent).passed
