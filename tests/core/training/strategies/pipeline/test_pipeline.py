"""Stages and parties against one process. Their workers step in this process."""

import numpy as np
import pytest

from ampify import core

from support.cutting import PARTIES, STAGES, cut, error_of_cut
from support.exact_auc import exact_auc
from support.hash_tables import KEY_OF, TABLE, keyed_ctr, rows_by_key, saved
from support.in_process import in_process  # noqa: F401
from support.serving import served
from support.splitting import DATA, INIT, distance, equal, laid_out, load, programs, train_here

cuts = pytest.mark.parametrize("how", [STAGES, PARTIES], ids=["stages", "parties"])


def cut_folder(name, format, folder, how, **options):
    cut(name, format, folder, **how, **options)
    return folder


@cuts
@pytest.mark.parametrize(
    ("name", "parts"),
    [("ctr", 1), ("sgd_sparse_clip", 4), ("momentum_clip_decay", 3), ("adam_lazy", 2)],
)
def test_twenty_steps_end_where_one_process_does(name, parts, how, format, tmp_path):
    assert error_of_cut(*programs(name, format), tmp_path, micro_batches=parts, **how) < 1e-4


@pytest.mark.parametrize("workers", [[2, 1], [1, 3]])
def test_stages_may_have_different_numbers_of_workers(workers, tmp_path):
    options = STAGES | {"stage_workers": workers, "micro_batches": 3}
    assert error_of_cut(*programs("adam_lazy", "desc"), tmp_path, **options) < 1e-4


@cuts
@pytest.mark.parametrize("options", [{"level": "O2"}, {"hash_tables": "*", "micro_batches": 2}])
def test_verify_passes(options, how, format, tmp_path):
    folder = cut_folder("adam_lazy", format, tmp_path / "out", how, **options)
    found = core.verify(programs("adam_lazy", format)[0], folder, inputs=DATA, steps=4)
    assert found.report["failures"] == []


@cuts
@pytest.mark.parametrize("feed", ["dense", "label"])
def test_an_overflow_in_one_role_skips_the_step_in_all(feed, how, tmp_path, monkeypatch):
    # A huge label overflows only its own role's gradients, and would be a bad line.
    monkeypatch.setattr("ampify.core.data.schema.labels_of", lambda program: {})
    folder = cut_folder("adam_lazy", "desc", tmp_path / "out", how, level="O1")
    data = load(DATA)
    data = saved(tmp_path / "data.npz", **data | {feed: data[feed] * 1e9})
    result, got = train_here(folder, data=str(data), steps=2, init=INIT)
    assert (result.skipped_steps, result.loss_scale) == (2, 2**14)
    assert equal(got, load(INIT))


@cuts
def test_a_hash_table_trains_as_a_plain_one(how, tmp_path):
    _, expected = train_here(laid_out("adam_lazy", "desc", tmp_path / "one", 0, 1), init=INIT)
    folder = cut_folder(
        "adam_lazy", "desc", tmp_path / "out", how, hash_tables="*", micro_batches=2
    )
    data, init = keyed_ctr(tmp_path)
    _, got = train_here(folder, data=str(data), init=init)
    rows = rows_by_key(got, TABLE)
    got[TABLE] = np.stack([rows[key] for key in KEY_OF.tolist()])
    assert distance(got, expected) < 1e-4 * distance(load(INIT), expected)


@cuts
def test_a_checkpoint_goes_to_one_process_and_back(how, tmp_path):
    one = laid_out("adam_lazy", "desc", tmp_path / "one", 0, 1)
    folder, run = cut_folder("adam_lazy", "desc", tmp_path / "out", how), tmp_path / "run"
    _, expected = train_here(one, init=INIT, steps=12)
    train_here(folder, init=INIT, steps=4, checkpoint=run)
    train_here(one, steps=8, checkpoint=run, resume=True)
    _, got = train_here(folder, steps=12, checkpoint=run, resume=True)
    assert distance(got, expected) < 1e-4 * distance(load(INIT), expected)


def test_a_party_may_be_called_startup(tmp_path):
    how = {"party": {"startup": "ids", "bank": "dense,label"}}
    folder = cut_folder("adam_lazy", "desc", tmp_path / "out", how, hash_tables="*")
    _, expected = train_here(folder, init=INIT, steps=4)
    train_here(folder, init=INIT, steps=2, checkpoint=tmp_path / "run")
    _, got = train_here(folder, steps=4, checkpoint=tmp_path / "run", resume=True)
    assert equal(got, expected)


@cuts
def test_the_exported_model_has_the_auc_that_was_evaluated(how, format, tmp_path):
    folder = cut_folder("adam", format, tmp_path / "out", how, level="O1")
    result, _ = train_here(folder, eval_data=str(DATA), batch_size=256)
    core.export(folder, folder.with_suffix(".npz"), tmp_path / "served")
    (scores,) = served(tmp_path / "served", data := load(DATA))
    assert result.evals[-1]["auc"] == pytest.approx(exact_auc(scores, data["label"]), abs=1e-3)


def own_columns(folder, rows=slice(None), other_rows=slice(None)):
    data = load(DATA) | {"row": np.arange(len(load(DATA)["ids"]))[:, None]}
    first = saved(folder / "a.npz", **{n: data[n][rows] for n in ("ids", "row")})
    second = saved(folder / "b.npz", **{n: data[n][other_rows] for n in ("dense", "label", "row")})
    return [f"a={first}", f"b={second}"]


def test_each_party_reads_its_own_files(tmp_path):
    folder = cut_folder("ctr", "pir", tmp_path / "out", PARTIES)
    _, got = train_here(folder, data=own_columns(tmp_path), init=INIT, id_column="row")
    assert equal(got, train_here(folder, init=INIT)[1])


@pytest.mark.parametrize(
    ("rows", "why"), [(slice(1, None), "party-a 4,095"), (slice(None, None, -1), "differ in row")]
)
def test_rows_that_do_not_line_up_are_an_error(rows, why, tmp_path):
    folder = cut_folder("ctr", "pir", tmp_path / "out", PARTIES)
    with pytest.raises(core.InputError, match=why):
        train_here(folder, data=own_columns(tmp_path, rows), id_column="row")


def test_separate_files_need_an_id_column(tmp_path):
    folder = cut_folder("ctr", "pir", tmp_path / "out", PARTIES)
    with pytest.raises(core.InputError, match="with --id-column"):
        train_here(folder, data=own_columns(tmp_path))
