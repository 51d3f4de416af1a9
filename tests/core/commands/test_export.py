import numpy as np
import pytest

from ampify import core
from ampify.core.analysis.scoring import predictions
from ampify.core.data.batches import needed_feeds
from ampify.core.data.seeding import index_limits, seeded_batches
from ampify.core.formats.programs import read_program
from ampify.core.options.convert import TARGETS
from ampify.core.training.model_files import load_model
from ampify.core.training.roles.standalone import StandaloneTrainer

from support.command import ampify
from support.paths import SAMPLES
from support.serving import served
from support.splitting import AWKWARD, DATA, INIT, load, programs, split, train_here

RAY = {"servers": 2, "trainers": 2, "min_block_size": 64}
FLEET = {"servers": 2, "trainers": 2, "runtime": "fleet", "mode": "async", "level": "O0"}


def exported(name, format, folder, **options):
    """The untrained original, a batch for it, and the report of its conversion's export."""
    main, startup = programs(name, format)
    trainer = StandaloneTrainer(load_model(main), keeps_gradients=True, hashed=())
    trainer.start({})
    np.savez(folder / "params.npz", **dict(trainer.parameters()))
    core.convert(main, folder / "converted", startup=startup, **options)
    report = core.export(folder / "converted", folder / "params.npz", folder / "out").report
    original = trainer.model.main
    batch = next(seeded_batches(needed_feeds(original), index_limits(original), {}, 16))
    return trainer, batch, report


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("adam_lazy", "desc", {"level": "O2"}),
        ("adam_lazy", "pir", {"level": "O2", "dtype": "bfloat16"}),
        ("irregular", "pir", {"level": "O1"}),
        ("backward_while", "desc", {"level": "O1"}),
        ("shared_table", "desc", RAY | {"level": "O2"}),
        ("shared_table", "pir", RAY | {"level": "O1", "mode": "geo"}),
        ("lookups", "desc", RAY),
        ("lookups", "pir", RAY),
        ("sequences", "desc", RAY),
        ("distributed", "desc", RAY),
        ("distributed", "desc", {}),
        ("recurrent", "desc", {}),
        ("recurrent", "pir", {}),
        ("lookups", "desc", FLEET),
        ("sequences", "desc", FLEET),
    ],
)
def test_the_predictor_answers_as_the_original_does_in_fp32(name, format, options, tmp_path):
    trainer, batch, report = exported(name, format, tmp_path, **options)
    main = trainer.model.main
    [expected] = trainer.session.run(main, batch, predictions(main))
    [found] = served(tmp_path / "out", batch)
    np.testing.assert_allclose(found, expected, atol=2e-6)
    assert "label" not in [feed["name"] for feed in report["feeds"]]
    assert core.convert(tmp_path / "out", dry_run=True).report["coverage"] > 0


@pytest.mark.parametrize("name", ["encoder", "cnn_train"])
def test_dropout_is_off_and_batch_norm_reads_its_statistics(name, format, tmp_path):
    _, batch, report = exported(name, format, tmp_path, level="O2")
    [whole] = served(tmp_path / "out", batch)
    [part] = served(tmp_path / "out", {name: array[3:5] for name, array in batch.items()})
    np.testing.assert_allclose(part, whole[3:5], atol=1e-5)
    assert not report["warnings"]


def test_any_target_takes_an_export(format, tmp_path):
    exported("adam_lazy", format, tmp_path, **RAY)
    for target in (t for t in TARGETS if t != "auto"):  # which needs feeds
        assert core.convert(tmp_path / "out", tmp_path / target, target=target).passed


def test_a_splits_checkpoint_gives_the_model_that_its_save_file_does(format, tmp_path):
    split("cnn_train" if format == "pir" else "adam_lazy", format, tmp_path / "split", level="O2")
    data = SAMPLES / "cnn_train" / "data.npz" if format == "pir" else DATA
    train_here(tmp_path / "split", data=data, steps=3, checkpoint=tmp_path / "run")
    for params in ("run", "split.npz"):
        core.export(tmp_path / "split", tmp_path / params, tmp_path / f"from-{params}")
    first, second = (p.read_bytes() for p in tmp_path.glob("from-*/inference.pdiparams"))
    assert first == second


def test_the_command_takes_a_checkpoint_of_an_earlier_release(tmp_path):
    stored = AWKWARD.parent / "stored" / "1"
    for name in ("training", "split"):
        params = stored / f"{name}_checkpoint"
        outcome = ampify("export", stored / name, "--params", params, "-o", tmp_path / name)
        assert (outcome.code, len(served(tmp_path / name, load(DATA))[0])) == (0, 4096)


@pytest.fixture
def folder(tmp_path):
    main, startup = programs("adam_lazy", "desc")
    return core.convert(main, tmp_path / "converted", startup=startup).output


def test_fetch_names_other_results_but_none_that_needs_a_label(folder, tmp_path):
    def run(fetch):
        return ampify("export", folder, "--params", INIT, "-o", tmp_path / "out", "--fetch", fetch)

    main = read_program(programs("adam_lazy", "desc")[0])
    hidden = [op.results()[0].name for op in main.body.ops if op.kind == "relu"]
    assert "computed from label" in run("mean_0.tmp_0").err
    unknown = run("nothing")
    assert (unknown.code, f"{hidden[0]}: relu [-1, 32]" in unknown.err) == (2, True)
    assert run(",".join(hidden)).code == 0
    assert [array.shape[1] for array in served(tmp_path / "out", load(DATA))] == [32, 16]


def test_weights_that_do_not_fit_are_refused_and_an_export_is_replaced_only_by_force(
    folder, tmp_path
):
    arrays, out = load(INIT), tmp_path / "out"
    for changed, cause in [
        ({"fc1.bias": arrays["fc1.bias"]}, "lacks"),
        (arrays | {"fc1.bias": np.zeros(3)}, "the program declares"),
        (arrays | {"fc1.bias": arrays["fc1.bias"] * np.nan}, "NaN in fc1.bias"),
    ]:
        np.savez(tmp_path / "bad.npz", **changed)
        with pytest.raises(core.InputError, match=cause):
            core.export(folder, tmp_path / "bad.npz", out)
    assert not out.exists()
    core.export(folder, INIT, out)
    with pytest.raises(core.InputError, match="--force"):
        core.export(folder, INIT, out)
    assert core.export(folder, INIT, out, force=True).report["passed"]
