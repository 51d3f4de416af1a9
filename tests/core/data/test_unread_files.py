import random
import shutil
import sys
from itertools import islice

import pytest

from ampify.core.data import epoch_schedule
from ampify.core.data.position import Position
from ampify.core.errors import InputError

from support.data_files import COUNT, ids, opened, stored, uneven_files, write_samples

pytestmark = pytest.mark.usefixtures("small_pieces")


class Job:
    """Runs that share a checkpoint."""

    def __init__(self):
        self.position, self.used = Position(), []

    def run(self, *names, trainers=1, steps=None, **options):
        """`steps` may have a number for each trainer."""
        self.data = data = opened(*names, **options).resumed(self.position)
        readings = [data.batches(rank, trainers) for rank in range(trainers)]
        counts = steps if isinstance(steps, list) else [steps] * trainers
        self.shares = [ids(islice(reading, n)) for reading, n in zip(readings, counts, strict=True)]
        self.position = stored(data.position([reading.cursor for reading in readings]))
        self.used += (new := [n for share in self.shares for n in share])
        return sorted(new)


@pytest.fixture
def job():
    return Job()


def write(path, numbers):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"id:{n}\n" for n in numbers))
    return path


@pytest.mark.parametrize("seed", range(24))
def test_uneven_trainers_resume_under_other_layouts_and_miss_nothing(
    seed, job, tmp_path, monkeypatch
):
    chance = random.Random(seed)
    monkeypatch.setattr(epoch_schedule, "_SMALL_BYTES", chance.choice([0, 0, 10**6]))
    uneven_files(tmp_path)
    write(tmp_path / "p-5", "xy")
    for run in range(5):
        write(tmp_path / f"late-{run}", range(COUNT + 9 * run, COUNT + 9 * run + 9))
        size, trainers = chance.choice([(8, 2), (8, 2), (5, 3), (16, 1)])
        steps = [None if run == 4 else chance.randrange(18) for _ in range(trainers)]
        options = {"epochs": 2, "shuffle": seed % 2 == 1, "max_bad_lines": 2}
        job.run(tmp_path, trainers=trainers, steps=steps, size=size, **options)
    assert sorted(job.used) == sorted([*range(COUNT + 45)] * 2)
    assert not job.position.unfinished


@pytest.mark.parametrize("format", ["slots", "parquet", "npz"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_each_trainer_goes_on_exactly_even_if_the_data_has_moved(format, shuffle, job, tmp_path):
    options, whole = {"trainers": 3, "epochs": 2, "shuffle": shuffle}, Job()
    whole.run(uneven_files(tmp_path / "a", format), **options)
    moved, shares = shutil.copytree(tmp_path / "a", tmp_path / "b"), [[], [], []]
    for data, steps in ((tmp_path / "a", 4), (moved, 6), (moved, None)):
        job.run(data, steps=steps, **options)
        shares = [a + b for a, b in zip(shares, job.shares, strict=True)]
    assert shares == whole.shares


def test_an_epoch_cannot_go_on_in_another_order_or_with_other_slots(job, tmp_path):
    (tmp_path / "part").write_text("id:1 other:2\n" * 20)
    job.run(tmp_path, steps=1, shuffle=True, seed=3)
    with pytest.raises(InputError, match="Resume with --shuffle --seed 3"):
        job.run(tmp_path)
    with pytest.raises(InputError, match=r"had other --slots.\nResume without --slots"):
        job.run(tmp_path, shuffle=True, seed=3, slots="other=id")
    job.run(tmp_path, shuffle=True, seed=3)
    assert job.run(tmp_path, epochs=2, slots="other=id") == [2] * 20


def test_a_day_is_used_once_however_it_is_given_again(job, tmp_path):
    days = [write(tmp_path / f"day{n}", range(20 * n, 20 * n + 20)) for n in range(3)]
    job.run(days[0])
    job.run(days[1])
    assert job.run(days[0]) == []
    assert job.run(tmp_path) == list(range(40, 60))
    assert job.run(days[1], epochs=2) == list(range(20, 40))


def test_an_earlier_day_that_was_mended_or_has_grown_is_not_used_again(job, tmp_path):
    days = [write(tmp_path / f"day{n}", range(20 * n, 20 * n + 20)) for n in range(3)]
    for day in days:
        job.run(day)
    write(days[0], [*range(5), 100, *range(6, 20)])
    write(days[1], [*range(20, 40), 101])
    assert job.run(tmp_path) == [101]
    job.run(write(tmp_path / "day3", range(60, 80)))
    write(days[0], range(200, 220))
    assert job.run(tmp_path) == list(range(200, 220))


def test_a_mended_file_is_known_however_many_have_come_since(job, tmp_path):
    job.run(write(tmp_path / "first", range(20)))
    for n in range(2100):
        write(tmp_path / "later" / str(n), [100 + n])
    job.run(tmp_path / "later")
    job.run(write(tmp_path / "last", [50]))
    assert job.run(write(tmp_path / "first", [*range(5), 60, *range(6, 20)])) == []


def test_a_new_day_under_the_old_name_is_new(job, tmp_path):
    job.run(write(tmp_path / "today", range(20)))
    assert job.run(write(tmp_path / "today", range(20, 40))) == list(range(20, 40))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_stopped_day_is_not_dropped_unasked(shuffle, job, tmp_path):
    first, second = write(tmp_path / "day1", range(20)), write(tmp_path / "day2", range(20, 40))
    job.run(first, steps=1, shuffle=shuffle)
    with pytest.raises(InputError, match=r"12 samples .* no longer has .*day1"):
        job.run(second, shuffle=shuffle)
    stopped = job.position
    job.run(second, first, shuffle=shuffle)
    assert sorted(job.used) == list(range(40))
    job.position = stopped
    assert job.run(second, shuffle=shuffle, skip_unfinished=True) == list(range(20, 40))


def test_an_epoch_goes_on_without_a_file_that_was_taken_away(job, tmp_path):
    job.run(uneven_files(tmp_path), steps=3, shuffle=True)
    early = [n for n in job.used if n >= 200]
    (tmp_path / "p-10").unlink()
    job.run(tmp_path, shuffle=True, skip_unfinished=True)
    assert sorted(job.used) == sorted([*range(200), *early])


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("trainers", [1, 2])
@pytest.mark.parametrize("name", ["part", "mended"])
def test_a_mended_line_is_used_and_no_other_twice(name, trainers, shuffle, job, tmp_path):
    options = {"trainers": trainers, "shuffle": shuffle}
    job.run(write(tmp_path / "part", [*range(150), "oops", *range(151, 200)]), steps=1, **options)
    job.run(write(tmp_path / name, range(200)), **options)
    assert sorted(job.used) == list(range(200))


@pytest.mark.parametrize("bad", [17, 150])
def test_a_bad_line_may_be_deleted_behind_the_used_ones(bad, job, tmp_path):
    good = [n for n in range(200) if n != bad]
    job.run(write(tmp_path / "part", [*range(bad), "oops", *range(bad + 1, 200)]), steps=2)
    job.run(write(tmp_path / "part", good))
    assert job.used == good


@pytest.mark.parametrize(("shuffle", "deleted"), [(True, 150), (False, 40)])
def test_rows_that_have_shifted_among_used_ones_are_refused(shuffle, deleted, job, tmp_path):
    job.run(write(tmp_path / "part", range(200)), steps=10, shuffle=shuffle)
    with pytest.raises(InputError, match="has 199 samples, and had 200 at the checkpoint"):
        job.run(write(tmp_path / "part", set(range(200)) - {deleted}), shuffle=shuffle)


@pytest.mark.parametrize("steps", [3, 15, None])
@pytest.mark.parametrize("shuffle", [False, True])
def test_lines_added_to_a_file_catch_up(steps, shuffle, job, tmp_path):
    job.run(write(tmp_path / "log", range(100)), steps=steps, shuffle=shuffle, epochs=2)
    job.run(write(tmp_path / "log", range(130)), shuffle=shuffle, epochs=2)
    assert sorted(job.used) == sorted([*range(130)] * 2)


def test_each_client_goes_on_in_its_own_files(job, tmp_path):
    for client in range(2):
        write_samples(
            tmp_path / f"{client}/a", [{"id": [20 * client + n]} for n in range(20)], "csv"
        )
    job.run(tmp_path / "{client}", trainers=2, steps=[1, None])
    write_samples(tmp_path / "1/b", [{"id": [40]}], "csv")
    job.run(tmp_path / "{client}", trainers=2)
    assert job.shares == [list(range(8, 20)), [40]]


@pytest.fixture
def generator(tmp_path, monkeypatch):
    """Gives 12 batches of the day that is set, in a block for each trainer."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "days.py").write_text(
        "import os\n"
        "def rows(rank, trainers):\n"
        "    first = 12 * int(os.environ['DAY']) + 12 // trainers * rank\n"
        "    return ({'id': [first + n]} for n in range(12 // trainers))\n"
    )

    def of_day(day):
        monkeypatch.setenv("DAY", str(day))
        return f"{tmp_path}/days.py:rows"

    return of_day


def test_a_generator_gives_each_day_once(generator, job):
    for day, steps in ((0, 2), (0, None), (1, None), (0, None), (1, None), (2, None)):
        job.run(generator(day), trainers=2, steps=steps)
        assert not job.data.warnings
    assert sorted(job.used) == list(range(36))


def test_a_generator_resumes_under_other_numbers_of_trainers(generator, job):
    for trainers, steps in ((2, [1, 2]), (3, [1, 0, 1]), (3, 1), (1, 1), (2, None), (4, None)):
        job.run(generator(0), trainers=trainers, steps=steps)
    assert sorted(job.used) == list(range(12))
    assert job.run(generator(1), trainers=3) == list(range(12, 24))


@pytest.mark.parametrize("trainers", [1, 2])
def test_a_generator_may_change_before_its_end_only_on_purpose(trainers, generator, job):
    job.run(generator(0), steps=5)
    with pytest.raises(InputError, match="had not reached the end"):
        job.run(generator(1), trainers=trainers)
    assert job.run(generator(1), trainers=trainers, skip_unfinished=True) == list(range(12, 24))


def test_files_take_an_unfinished_generators_place_only_on_purpose(generator, job, tmp_path):
    job.run(generator(0), steps=5)
    with pytest.raises(InputError, match="--skip-unfinished"):
        job.run(first := write(tmp_path / "first", [50]))
    assert job.run(first, skip_unfinished=True) == [50]
    assert job.run(write(tmp_path / "second", [51])) == [51]


def test_a_trainer_that_had_not_begun_a_generators_new_day_resumes(generator, job):
    for day, steps in ((0, None), (1, [2, 0]), (1, None)):
        job.run(generator(day), trainers=2, steps=steps)
    assert sorted(job.used) == list(range(24))
