import json
import shutil
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ampify.core import inspect
from ampify.core.errors import InputError
from ampify.core.partition.split_folder import read_fleet_split

from support.damage import damaged_json, fuzzing
from support.fleet import convert


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return convert("ctr", tmp_path_factory.mktemp("fleet") / "split")


@pytest.fixture
def folder(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "split")


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("cluster.json", '"trainers": 2', '"trainers": 3', "server-0 is not server 0 of 3"),
        ("cluster.json", "1000", "2000", "makes no embedding.weight"),
        ("cluster.json", "fc1.bias", "fc9.bias", "makes no fc9.bias"),
        ("cluster.json", '"sync"', '"fast"', "is not valid"),
        ("tables.prototxt", "shard_num: 2\n", "shard_num: 3\n", "does not match"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(folder, name, old, new, cause):
    (folder / name).write_text((folder / name).read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        read_fleet_split(folder)


def test_a_parameter_that_would_not_be_saved_is_refused(folder):
    cluster = json.loads((folder / "cluster.json").read_text())
    del cluster["parameters"]["embedding.weight"]
    (folder / "cluster.json").write_text(json.dumps(cluster))
    with pytest.raises(InputError, match="weight is not listed as a parameter"):
        read_fleet_split(folder)


def test_servers_that_changed_places_are_refused(folder):
    shutil.copy(folder / "server-0/main.pdmodel", folder / "server-1/main.pdmodel")
    with pytest.raises(InputError, match="server-1 is not server 1"):
        read_fleet_split(folder)


def test_a_program_that_links_out_of_the_folder_is_refused(converted, folder):
    (folder / "server-0/main.pdmodel").unlink()
    (folder / "server-0/main.pdmodel").symlink_to(converted / "server-0/main.pdmodel")
    with pytest.raises(InputError, match="leads out of the folder"):
        read_fleet_split(folder)


def test_the_placement_is_shown_from_the_programs_and_not_the_report(folder):
    report = json.loads((folder / "report.json").read_text())
    assert inspect(folder).report["split"] == report["split"]
    (folder / "report.json").write_text(json.dumps(report | {"split": {"servers": 1}}))
    assert inspect(folder).report["split"] == report["split"] | {"estimate": None}


@fuzzing
@given(data=st.data())
def test_a_damaged_cluster_file_is_refused_or_names_the_same_tables(converted, folder, data):
    damaged = data.draw(damaged_json((converted / "cluster.json").read_bytes()))
    (folder / "cluster.json").write_bytes(damaged)
    with suppress(InputError):
        found, whole = read_fleet_split(folder).plan, read_fleet_split(converted).plan
        assert [table.size for table in found.tables] == [table.size for table in whole.tables]
