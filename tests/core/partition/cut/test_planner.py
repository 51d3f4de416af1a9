import pytest

from ampify import core

from support.cutting import PARTIES, STAGES, cut, plan_of


def test_without_labels_the_cut_follows_the_lookups(format, tmp_path):
    cut("ctr", format, tmp_path, **STAGES)
    first, second = (part["task"]["pulls"] for part in plan_of(tmp_path)["parts"])
    assert list(first) == ["embedding.weight"]
    assert len(second) == 6
    assert {path.parent.name for path in tmp_path.glob("*/main.*")} == {
        *("stage-0", "stage-1", "server-0", "server-1")
    }


def test_only_the_rows_and_their_gradient_cross_between_parties(format, tmp_path):
    channels, size = cut("ctr", format, tmp_path, **PARTIES)["split"]["channels"], 1024 * 6 * 8 * 4
    found = sorted((c["source"], len(c["tensors"]), c["bytes"]) for c in channels)
    assert found == [("party-a", 1, size), ("party-b", 1, size)]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_what_a_lowered_op_reads_or_gives_crosses_low(dtype, format, tmp_path):
    cut("ctr", format, tmp_path, level="O1", dtype=dtype, **STAGES)
    wide = [c for c in plan_of(tmp_path)["crossings"] if c["shape"][-1] > 1]
    assert [(c["is_gradient"], c["dtype"]) for c in wide] == [(False, dtype), (True, dtype)]


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_a_partys_folder_has_no_name_of_anothers(level, format, tmp_path):
    cut("adam_lazy", format, tmp_path, level=level, **PARTIES)
    a, b = (b"".join(map(type(tmp_path).read_bytes, tmp_path.glob(f"party-{n}/*"))) for n in "ab")
    assert [name in a for name in (b"embedding.w", b"fc1", b"fc3", b"label")] == [1, 0, 0, 0]
    assert [name in b for name in (b"embedding", b"fc1", b"fc3", b"label")] == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("name", "options", "why"),
    [
        ("ctr", {"party": {"a": "dense", "b": "ids,label"}}, "the raw feed dense of a to b"),
        ("ctr", {"party": {"a": "ids", "b": "label"}}, "no party owns the feed dense"),
        ("ctr", {"party": {"a": "ids,dense", "b": "dense,label"}}, "given to both a and b"),
        ("ctr", {"party": {"a": "idz", "b": "dense,label"}}, "Did you mean ids"),
        ("ctr", PARTIES | {"servers": 2}, "--servers does not apply"),
        ("ctr", STAGES | {"stage_workers": [1, 1, 1]}, "there are 2 stages"),
        ("ctr", STAGES | {"mode": "geo"}, "no stage has a whole one"),
        ("ctr", STAGES | {"runtime": "fleet"}, "runs on Ray"),
        ("cnn_train", STAGES, "nowhere to cut"),
    ],
)
def test_a_cut_that_cannot_be_made_is_refused(name, options, why, tmp_path):
    with pytest.raises(core.InputError, match=why):
        cut(name, "desc", tmp_path / "out", **options)
