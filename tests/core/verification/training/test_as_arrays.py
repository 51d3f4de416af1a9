import pytest

from ampify import core
from ampify.core.tables.hash_shard import HashShard

from support.hash_tables import FIXTURES, TABLE, converted, keyed_ctr
from support.in_process import in_process  # noqa: F401
from support.splitting import programs

SPLIT = {"servers": 2, "trainers": 2}


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("adam_lazy", "desc", {"level": "O2"}),
        ("adam_sparse", "desc", {}),
        ("adam_sparse", "pir", SPLIT),
        ("ctr", "pir", {"mode": "geo", **SPLIT}),
        ("lamb_table", "pir", {"table_optimizer": "adagrad"}),
        ("adam_lazy", "desc", {"table_optimizer": "adagrad:lr=0.1", **SPLIT}),
    ],
)
def test_verify_follows_a_table_under_any_keys(name, format, options, tmp_path):
    folder = converted(name, tmp_path / "out", format, hash_tables="*", **options)
    data, init = keyed_ctr(tmp_path)
    given = {"init": init} if name == "adam_lazy" else {}
    report = core.verify(programs(name, format)[0], folder, inputs=data, steps=4, **given).report
    assert not report["failures"]
    assert {TABLE, "words"} & {output["name"] for output in report["outputs"]}


@pytest.mark.parametrize("layout", [{}, SPLIT])
@pytest.mark.parametrize("name", ["count", "counters"])
def test_verify_allows_for_entries_and_counters_but_not_for_lost_updates(
    name, layout, tmp_path, monkeypatch
):
    folder, original = converted(name, tmp_path / "out", **layout), FIXTURES / name / "desc"
    (data := tmp_path / "data.txt").write_text(
        "".join(f"ids:{2**64 - 1 - n % 7} click:{n % 2}\nids:0 click:1\n" for n in range(20))
    )

    def failures():
        found = core.verify(original / "main.pdmodel", folder, inputs=data, steps=9, batch_size=8)
        return found.report["failures"]

    assert not failures()
    monkeypatch.setattr(HashShard, "_put", lambda *_: None)
    assert "table" in failures()[0]
