"""Labels, padding ids and batch norm, as a saved program declares them."""

import numpy as np
import pytest

from ampify.core.data.batches import needed_feeds, open_data
from ampify.core.data.program_needs import Label, labels_of, normalises_batch, padding_ids
from ampify.core.errors import InputError
from ampify.core.formats.programs import read_program
from ampify.core.options.train import ReadingOptions

from support.data_files import write_samples
from support.paths import SAMPLES, training_programs
from support.text_programs import program_of

BOTH = pytest.mark.parametrize("format", ["desc", "pir"])
GOOD = {"click": [1], "user": [3], "ad": [4], "site": [5], "dense": [0.5, 1.0, 2.0]}


def opened(path, program, **options):
    feeds, options = needed_feeds(program), ReadingOptions(**options)
    return open_data(str(path), feeds, 4, options=options, program=program)


@pytest.mark.parametrize("main", ["desc/main.pdmodel", "pir/main.json"])
@pytest.mark.parametrize("format", ["slots", "csv", "parquet", "npz"])
@pytest.mark.parametrize(
    ("label", "cause"), [([], "no value for click"), ([-1.0], "loss takes labels from 0 to 1")]
)
def test_a_label_that_is_missing_or_unfit_is_a_bad_line(main, format, label, cause, tmp_path):
    program, samples = read_program(SAMPLES / "ads" / main), [GOOD, GOOD | {"click": label}, GOOD]
    if format != "npz":
        write_samples(tmp_path / "part", samples, format)
    elif label:
        np.savez(tmp_path / "part", **{name: [s[name] for s in samples] for name in GOOD})
    else:
        np.savez(
            tmp_path / "part", **{n: [v] * 3 for n, v in GOOD.items()} | {"click": [1, np.nan, 1]}
        )
    with pytest.raises(InputError, match=f"(line|row) [23]: .*{cause}"):
        list(opened(tmp_path, program).batches())
    [batch] = opened(tmp_path, program, max_bad_lines=1).batches()
    assert batch["click"].tolist() == [[1], [1]]


@BOTH
def test_padding_and_missing_ids_are_the_lookups_padding_id(format, tmp_path):
    program = program_of(
        """
        items = feed([-1, -1], "int64")
        user = feed([-1, 1], "int64")
        table = weight([51, 2])
        rows = embedding(items, table, padding_idx=50, as_dtype="float32")
        narrow = cast(user, dtype="int32", as_dtype="int32")
        row = embedding(narrow, table, padding_idx=7, as_dtype="float32")
        """,
        format,
    )
    assert padding_ids(program).items() >= {"items": 50, "user": 7}.items()
    (tmp_path / "part").write_text("items:0 items:1 user:1\nitems:2\nuser:2\n")
    [batch] = opened(tmp_path, program).batches()
    assert batch["items"].tolist() == [[0, 1], [2, 50], [50, 50]]
    assert batch["user"].tolist() == [[1], [7], [2]]


@BOTH
def test_classes_are_as_many_as_the_scores_and_images_need_no_large_batch(format):
    program = read_program(training_programs("cnn_train", format)[0])
    assert list(labels_of(program).values()) == [Label(0, 3, ignored=-100)]
    assert not normalises_batch(program)


@BOTH
@pytest.mark.parametrize(("given", "least"), [("y", 0), ("moved", -np.inf)])
def test_a_label_that_the_program_converts_may_be_anything(given, least, format):
    program = program_of(
        f"""
        x = feed([-1, 1])
        y = feed([-1, 1])
        w = weight([1, 1])
        p = matmul(x, w)
        moved = scale(y, scale=0.5, bias=0.5)
        loss = log_loss(p, {given}, epsilon=0.0001)
        """,
        format,
    )
    assert labels_of(program)["y"].least == least
