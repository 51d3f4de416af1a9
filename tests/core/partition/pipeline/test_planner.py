import pytest

from ampify.core import InputError

from support.planning import feed_names, kinds, planned

FC1, FC2, FC3 = ({f"fc{n}.weight", f"fc{n}.bias"} for n in (1, 2, 3))
TABLE = {"embedding.weight"}


def staged(name="ctr", format="desc", **flags):
    return planned(name, format, servers=2, heter=True, **flags)


def pushes(job):
    return [set(part.task.pushes) for part in job.plan.cut.parts]


def on_gpu(*numbers):
    def edit(program):
        for number in numbers:
            program.body.ops[number].attrs["op_device"] = "gpu"

    return edit


def test_by_default_the_lookups_are_on_a_cpu_and_the_layers_on_a_gpu(format):
    job = staged(format=format)
    assert pushes(job) == [TABLE, FC1 | FC2 | FC3]
    assert [(p.takes_gpu, p.has_loss) for p in job.plan.cut.parts] == [(False, False), (True, True)]


def test_only_stage_0_reads_the_batch(format):
    split = staged(format=format).split
    assert [set(split.feeds_of(part)) for part in split.plan.cut.parts] == [
        {"ids", "dense", "label"},
        set(),
    ]


def test_a_device_guard_in_the_middle_makes_three_stages():
    job = staged(edit=on_gpu(6, 7, 8))
    assert pushes(job) == [TABLE | FC1, FC2, FC3]
    assert [part.takes_gpu for part in job.plan.cut.parts] == [False, True, False]


def test_a_region_starts_a_stage_and_later_ops_follow_it(format):
    regions = [{"vars": "fc2.*", "stage": 1}, {"vars": "fc3.*", "stage": 2}]
    assert pushes(staged(format=format, region=regions)) == [TABLE | FC1, FC2, FC3]


def test_each_activation_goes_forward_and_its_gradient_comes_back():
    crossings = staged(edit=on_gpu(6, 7, 8)).plan.cut.crossings
    assert {(c.tensor, c.source[-1], c.target[-1], c.is_gradient) for c in crossings} == {
        ("relu_0.tmp_0", "0", "1", False),
        ("relu_1.tmp_0", "1", "2", False),
        ("label", "0", "2", False),
        ("relu_1.tmp_0@GRAD", "2", "1", True),
        ("relu_0.tmp_0@GRAD", "1", "0", True),
    }


def test_the_joined_stages_have_the_ops_of_an_uncut_trainer(format):
    (joined,) = staged(format=format).split.mains()
    (uncut,) = planned("ctr", format, servers=2).split.mains()
    # A constant is copied to each stage that reads it, and one that no op reads is dropped.
    ours, theirs = (sorted(k for k in kinds(p) if k != "full") for p in (joined, uncut))
    assert ours == theirs
    assert feed_names(joined) == feed_names(uncut)


def test_only_the_stage_with_the_lookups_computes_ids(format):
    split = staged("lookups", format).split
    assert [("ids", 0) in split.programs_of(f"stage-{n}") for n in (0, 1)] == [True, False]


def test_the_workers_of_stage_0_are_the_trainers():
    plan = staged(stage_workers="3,2").plan
    assert plan.trainers == 3
    assert plan.roles[1].processes() == ["stage-1-worker-0", "stage-1-worker-1"]


def test_workers_without_a_micro_batch_are_warned_of():
    assert "a step has work for 2" in staged(stage_workers="1,3", micro_batches=2).warnings
    assert not staged(stage_workers="1,3", micro_batches=3).warnings


def test_auto_never_chooses_geo_for_stages():
    assert planned("ctr", servers=2, mode="auto").plan.mode == "geo"
    assert staged(mode="auto").plan.mode == "async"


def test_statistics_over_a_micro_batch_are_warned_of():
    assert "data_norm takes its statistics" in staged("data_norm", micro_batches=2).warnings


def test_a_fixed_batch_cannot_be_divided():
    def fix_batch(program):
        for feed in program.feeds():
            feed.shape = (32, *feed.shape[1:])

    with pytest.raises(InputError, match="in batches of 32, which cannot be divided"):
        staged(edit=fix_batch, micro_batches=2)


@pytest.mark.parametrize(
    ("stage", "cause"), [(2, "no op is in stage 1"), (0, "every op is in stage 0")]
)
def test_regions_that_leave_a_stage_empty_are_refused(stage, cause):
    with pytest.raises(InputError, match=cause):
        staged(region=[{"vars": "fc3.*", "stage": stage}])
