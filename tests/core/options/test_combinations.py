import re
from pathlib import Path

import pytest

from ampify.core import InputError
from ampify.core.options.combinations import check_combinations
from ampify.core.options.combinations.convert import CONVERT
from ampify.core.options.combinations.train import TRAIN
from ampify.core.options.combinations.verify import VERIFY
from ampify.core.options.convert import ConvertOptions
from ampify.core.options.train import TrainOptions
from ampify.core.options.verify import VerifyOptions

from support.command import ampify
from support.paths import SAMPLES

AUTO = {"target": "auto", "inputs": "feeds"}
SPLIT = {"servers": 2, "startup": "startup"}
FLEET = SPLIT | {"runtime": "fleet"}
STAGES = SPLIT | {"heter": True}
PARTIES = {"party": ["a=x", "b=y"], "startup": "startup"}
CACHED = SPLIT | {"cache_rows": 10}

# In the order of the table.
CONVERT_CASES = [
    ("training", {"learning_rate": 1, "lr_schedule": "piecewise:values=1"}, "names every rate"),
    ("inference", {"metric": "ctc"}, "--metric needs --inputs"),
    ("training", {"k_steps": 3}, "--k-steps needs --servers"),
    ("inference", {"threads": 2}, "--threads has no effect without --target auto"),
    ("inference", {"target": "auto"}, "--target auto needs --inputs"),
    ("inference", AUTO | {"dtype": "bf16"}, "chooses the dtype itself"),
    ("inference", AUTO | {"no_params": True}, "writes a whole model"),
    ("training", SPLIT | {"stage_workers": "1,1"}, "--stage-workers needs --heter"),
    ("training", SPLIT | {"region": [{"ops": "1", "stage": 1}]}, "stage needs --heter"),
    ("training", SPLIT | {"micro_batches": 2}, "needs --heter or --party"),
    ("training", PARTIES | {"trainers": 2}, "--trainers does not apply with --party"),
    ("training", PARTIES | {"runtime": "fleet"}, "--party runs on Ray"),
    ("training", STAGES | {"mode": "geo"}, "--mode geo updates a trainer's own copy"),
    ("training", STAGES | {"trainers": 2, "stage_workers": "3,1"}, "gives stage 0 3"),
    ("training", SPLIT | {"cache_staleness": 2}, "needs --cache-rows"),
    ("training", CACHED | FLEET, "--cache-rows runs on Ray"),
    ("training", CACHED | STAGES, "--heter cuts it"),
    ("training", CACHED | {"mode": "geo"}, "in geo mode"),
    ("training", CACHED | {"trainers": 2}, "sync mode forbids"),
    ("training", SPLIT | {"private": "w"}, "--private needs --mode federated"),
    ("training", SPLIT | {"mode": "federated", "clients_per_round": 2}, "above the 1 of"),
    ("training", FLEET | {"mode": "federated"}, "--mode federated is not for"),
    ("training", FLEET | {"hash_tables": "*"}, "--hash-tables is not for"),
    ("training", FLEET | {"target": "cpu"}, "cannot send low precision"),
    ("training", FLEET | {"level": "O2"}, "(--level O2)"),
    ("training", FLEET | {"region": [{"ops": "1", "level": "O1"}]}, "a region's level"),
    ("training", FLEET | {"loss_scaling": "static"}, "(--loss-scaling)"),
    ("training", FLEET | {"min_block_size": 8}, "--min-block-size has no effect"),
    ("training", SPLIT | {"endpoints": "a:1,b:1"}, "--endpoints has no effect"),
    ("several programs", STAGES, "--heter cuts one main program"),
    ("several programs", FLEET, "cannot serve several"),
    ("inference", {"startup": "startup"}, "model has no gradient or optimizer ops"),
    ("inference", {"loss_scaling": "static"}, "--loss-scaling has no effect"),
    ("inference", {"learning_rate": 0.1}, "--learning-rate has no effect"),
    ("inference", {"target": "cpu", "no_params": True}, "--no-params writes none"),
    ("inference", {"target": "cpu", "keep_io_types": False}, "outputs stay float32"),
    ("inference", {"target": "onnx", "dtype": "bf16"}, "exports no bfloat16"),
    ("training", {"target": "onnx"}, "--target onnx is for inference models"),
    ("training", {"target": "cpu"}, "for inference models and splits"),
    ("training", {"clamp_masks": True}, "--clamp-masks is for inference"),
    ("training", {"inputs": "feeds"}, "--inputs calibrates inference programs"),
    ("training", {"servers": 1}, "needs the startup program"),
]


@pytest.mark.parametrize(("kind", "flags", "cause"), CONVERT_CASES)
def test_convert_names_the_conflict(kind, flags, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        check_combinations(CONVERT, ConvertOptions.of(**flags), Path("model"), [kind])


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("inference", {"loss_scaling": "none", "inputs": "feeds", "tolerance": 0.1}),
        ("training", FLEET | {"level": "O0", "loss_scaling": "none", "endpoints": "a:1,b:1"}),
        ("training", STAGES | {"trainers": 3, "stage_workers": "3,1", "micro_batches": 2}),
        ("training", PARTIES | {"micro_batches": 2}),
        ("training", CACHED | {"trainers": 2, "mode": "async", "target": "cpu"}),
    ],
)
def test_what_goes_together_passes(kind, flags):
    assert check_combinations(CONVERT, ConvertOptions.of(**flags), Path("model"), [kind]) == []


@pytest.mark.parametrize(
    ("kind", "flags", "cause"),
    [
        ("inference", {"shape": {"x": (1, 3)}, "inputs": "feeds"}, "--shape is for seeded"),
        ("inference", {"steps": 2}, "--steps is for training programs"),
        ("inference", {"slots": "a,b"}, "--slots is for training programs"),
        ("training", {"min_agreement": 0}, "--min-agreement is for inference"),
        ("training", {"params": "weights"}, "--params is for inference"),
    ],
)
def test_verify_names_the_conflict(kind, flags, cause):
    with pytest.raises(InputError, match=cause):
        check_combinations(VERIFY, VerifyOptions.of(**flags), Path("model"), [kind])


@pytest.mark.parametrize(
    ("kind", "flags", "cause"),
    [
        ("ray", {"max_restarts": 1}, "--max-restarts needs --checkpoint"),
        ("ray", {"skip_unfinished": True}, "--skip-unfinished needs --resume"),
        ("no parties", {"id_column": "user"}, "lines up the rows of parties"),
        ("no federation", {"clients_per_round": 1}, "is for a federated split"),
        ("no split", {"timeout": 5}, "--timeout is for a split"),
        ("ray", {"launch_barrier": False}, "--no-launch-barrier is for fleet"),
        ("fleet", {"checkpoint": "run"}, "cannot train with --checkpoint"),
        ("fleet", {"resources": "trainer=CPU:2"}, "cannot train with --resources"),
        ("fleet", {"eval_data": "test", "eval_every": 5}, "cannot train with --eval-every"),
        ("fleet", {"device": "gpu"}, "cannot train on a GPU"),
        ("no hash tables", {"evict_below": 0}, "--evict-below is for hash tables"),
    ],
)
def test_train_names_the_conflict(kind, flags, cause):
    with pytest.raises(InputError, match=cause):
        check_combinations(TRAIN, TrainOptions.of(**flags), Path("model"), [kind])


@pytest.mark.parametrize(
    ("table", "kind"), [(CONVERT, ConvertOptions), (VERIFY, VerifyOptions), (TRAIN, TrainOptions)]
)
def test_a_table_names_only_options_that_exist(table, kind):
    named = {name for conflict in table for name in conflict.options}
    assert named <= kind.declarations().keys()


def test_an_option_without_effect_is_refused_as_a_flag_and_a_warning_in_a_config(tmp_path):
    command = ["convert", SAMPLES / "cnn" / "desc", "--dry-run"]
    (tmp_path / "shared.toml").write_text("learning_rate = 0.1")
    typed = ampify(*command, "--learning-rate", 0.1)
    configured = ampify(*command, "--config", tmp_path / "shared.toml")
    assert (typed.code, configured.code) == (2, 0)
    assert all("--learning-rate has no effect" in done.err for done in (typed, configured))
