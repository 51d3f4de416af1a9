import shutil

import pytest

from ampify import core
from ampify.core.errors import InputError

from support.paths import SUFFIX, training_programs


def folder_with(folder, format, main, *startups):
    folder.mkdir()
    programs = training_programs("ctr", format)
    shutil.copy(programs[0], folder / f"{main}{SUFFIX[format]}")
    for name in startups:
        shutil.copy(programs[1], folder / f"{name}{SUFFIX[format]}")
    return folder


@pytest.mark.parametrize("options", [{}, {"servers": 2}])
@pytest.mark.parametrize(
    "names", [("main", "startup"), ("train", "init"), ("main_b", "startup_a", "startup_b")]
)
def test_convert_finds_the_startup_program_in_a_folder(names, options, format, tmp_path):
    folder = folder_with(tmp_path / "model", format, *names)
    main, startup = (folder / f"{name}{SUFFIX[format]}" for name in (names[0], names[-1]))
    found = core.convert(folder, tmp_path / "found", **options).output
    named = core.convert(main, tmp_path / "named", startup=startup, **options).output
    programs = [p for p in named.rglob(f"*{SUFFIX[format]}") if p.stem not in ("report", "cluster")]
    assert len(programs) > 1
    for path in programs:
        assert (found / path.relative_to(named)).read_bytes() == path.read_bytes()


def test_two_programs_that_could_be_the_startup_program_are_refused(format, tmp_path):
    folder = folder_with(tmp_path / "model", format, "train", "startup_a", "startup_b")
    with pytest.raises(InputError, match=r"could be the startup program.*startup_a"):
        core.convert(folder, tmp_path / "out")
