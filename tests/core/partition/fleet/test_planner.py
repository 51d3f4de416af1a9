import json

import pytest

from ampify.core.formats.programs import read_program

from support.command import ampify
from support.fleet import convert, programs_of, try_convert
from support.paths import training_programs

HALVING = ("--lr-schedule", "exponential:gamma=0.5,decay_steps=4")


def types(path):
    return [op.type for op in read_program(path).walk()]


def cluster(folder):
    return json.loads((folder / "cluster.json").read_text())


@pytest.mark.parametrize("mode", ["sync", "async", "geo"])
def test_the_trainer_pulls_and_pushes_and_holds_no_table(tmp_path, mode):
    folder = convert("shared_table", tmp_path / "split", "--mode", mode)
    ops = types(folder / "trainer/main.pdmodel")
    assert ops.count("distributed_lookup_table") == 2
    assert (ops.count("distributed_push_sparse"), ops[-1]) == (1, "send")
    assert not {"sgd", "lookup_table_v2", "lookup_table_v2_grad"} & set(ops)
    for name in ("main", "startup"):
        assert (
            "embedding.weight"
            not in read_program(folder / f"trainer/{name}.pdmodel").persistables()
        )


def test_each_server_listens_at_its_endpoint_and_makes_its_own_rows(tmp_path):
    flags = ("--endpoints", "ps-0:7000, ps-1:7000,10.0.0.3:7001", "--mode", "async")
    folder = convert("ctr", tmp_path / "split", *flags, servers=3, trainers=4)
    (op,) = read_program(folder / "server-1/main.pdmodel").walk()
    assert op.type == "listen_and_serv"
    named = ("endpoint", "pserver_id", "Fanin", "distributed_mode", "rpc_send_thread_num")
    assert [op.attrs[name] for name in named] == ["ps-1:7000", 1, 4, 1, 12]
    made = [read_program(folder / f"server-{n}/startup.pdmodel").persistables() for n in range(3)]
    assert [own["embedding.weight"].shape for own in made] == [(334, 8), (333, 8), (333, 8)]


def test_endpoints_are_on_loopback_by_default(tmp_path):
    folder = convert("ctr", tmp_path / "split")
    assert cluster(folder)["endpoints"] == ["127.0.0.1:6170", "127.0.0.1:6171"]


def test_the_table_config_has_the_rate_that_was_asked_for(tmp_path):
    folder = convert("ctr", tmp_path / "split", "--learning-rate", 0.25)
    config = (folder / "tables.prototxt").read_text()
    assert "learning_rate: 0.25" in config
    assert '"fill_constant&0.25"' in config


def test_the_report_places_every_value_once(tmp_path):
    section = try_convert("ctr", tmp_path / "split", "--json", servers=3).json["split"]
    for parameter in section["parameters"]:
        held = sorted(
            n for s in parameter["shards"] for n in range(s["start"], s["stop"], s["step"])
        )
        rows, *rest = parameter["shape"]
        assert held == list(range(rows if parameter["sparse"] or not rest else rows * rest[0]))
    assert len(section["parameters"]) == 7


@pytest.mark.parametrize(("model", "mode"), [("ctr", "geo"), ("adam_lazy", "async")])
def test_auto_chooses_a_mode_and_records_it(tmp_path, model, mode):
    folder = convert(model, tmp_path / "split", "--mode", "auto")
    assert cluster(folder)["mode"] == mode
    assert f'mode = "{mode}"' in (folder / "ampify.toml").read_text()


def test_its_own_config_repeats_a_conversion_byte_for_byte(tmp_path):
    first, second = convert("ctr", tmp_path / "first", *HALVING), tmp_path / "second"
    ampify("convert", programs_of("ctr")[0], "--config", first / "ampify.toml", "-o", second)
    files = [path.relative_to(first) for path in first.rglob("*.*")]
    assert all((first / name).read_bytes() == (second / name).read_bytes() for name in files)


def test_adam_is_accepted_with_a_warning_of_how_it_differs(tmp_path):
    outcome = try_convert("adam_lazy", tmp_path / "split")
    assert outcome.code == 0
    assert "corrects the bias" in outcome.err


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        *[(name, (), name) for name in ("momentum", "adamw", "adagrad", "rmsprop", "lamb")],
        *[(name, (), "clip") for name in ("sgd_clip_norm", "sgd_clip_value", "sgd_sparse_clip")],
        ("adam", HALVING, "--lr-schedule"),
        ("already_amp", (), "mixed precision"),
        ("ctr", ("--level", "O1"), "mixed precision"),
        ("ctr", ("--loss-scaling", "static"), "mixed precision"),
    ],
)
def test_what_the_servers_cannot_do_is_left_to_ray(tmp_path, model, flags, cause):
    outcome = try_convert(model, tmp_path / "split", *flags)
    assert outcome.code == 2
    assert cause in outcome.err
    assert "--runtime ray" in outcome.err
    assert not (tmp_path / "split").exists()


def test_pir_and_several_programs_are_left_to_ray(tmp_path):
    flags = ("--servers", 2, "--runtime", "fleet", "-o", tmp_path / "split", "--startup")
    main, startup = training_programs("ctr", "pir")
    pir = ampify("convert", main, *flags, startup)
    main, startup = programs_of("two_losses_a")
    several = ampify("convert", main, programs_of("two_losses_b")[0], *flags, startup)
    assert [(o.code, "--runtime ray" in o.err) for o in (pir, several)] == [(2, True)] * 2


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("no_optimizer", (), "no optimizer"),
        ("noam", (), "--learning-rate"),
        ("adam", ("--mode", "geo"), "needs SGD"),
        ("ctr", ("--endpoints", "a:1"), "2 servers, not 1"),
        ("ctr", ("--endpoints", "a:1,a:1"), "twice"),
        ("ctr", ("--endpoints", "a:1,$(b):70000"), "not HOST:PORT"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, model, flags, cause):
    outcome = try_convert(model, tmp_path / "split", *flags)
    assert (outcome.code, cause in outcome.err) == (2, True), outcome.err


def test_clipping_stays_on_the_trainers_where_each_gradient_is_an_update(tmp_path):
    folder = convert("sgd_sparse_clip", tmp_path / "split", "--mode", "async")
    ops = types(folder / "trainer/main.pdmodel")
    assert ops.index("squared_l2_norm") < ops.index("distributed_push_sparse")
