import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given

from ampify.core import InputError
from ampify.core.data.feeds import read_feeds
from ampify.core.data.recordings import own_inputs, recorded_models
from ampify.core.formats.programs import read_program
from ampify.core.recording.feed_arrays import npz_of
from ampify.core.recording.identity import Identity
from ampify.core.recording.writer import (
    MANIFEST_NAME,
    SETTINGS_NAME,
    SKIPPED_FOLDER,
    RecordingWriter,
    Settings,
)

from support.damage import damaged_json, fuzzing
from support.text_programs import save_model

MODEL = "x = feed([-1, 4])\nw = weight([4, 4], {fill})\ny = matmul(x, w)\nfetch(y)"
NPZ = npz_of({"x": np.ones((1, 4), "float32")})


def writer_in(folder, max_bytes=2**20):
    (folder / SKIPPED_FOLDER).mkdir(exist_ok=True)
    settings = Settings(str(folder / "feeds"), 100, max_bytes)
    (folder / SETTINGS_NAME).write_text(json.dumps(asdict(settings)))
    return RecordingWriter(folder)


def model(folder, fill=1):
    return save_model(MODEL.format(fill=fill), "desc", folder)


def found_for(path, folder):
    return own_inputs(folder / "feeds", path, read_program(path), None, None).name


def test_writers_at_once_share_one_bound_on_bytes(tmp_path):
    stores = [writer_in(tmp_path, 11 * len(NPZ) - 1) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: stores[n % 4].add(Identity(None, str(n % 2)), NPZ), range(40)))
    models = recorded_models(tmp_path / "feeds")
    assert (len(models), sum(len(model.files) for model in models)) == (2, 10)
    assert sum(tally.stat().st_size for tally in (tmp_path / SKIPPED_FOLDER).iterdir()) == 30


def test_copies_of_one_model_are_told_apart_by_where_they_lie(tmp_path):
    writer = writer_in(tmp_path)
    for name in ("front", "back"):
        writer.add(Identity.of_files(model(tmp_path / name / "det")), NPZ)
    assert found_for(model(tmp_path / "moved" / "back" / "det"), tmp_path) == "back-det"
    with pytest.raises(InputError, match="several folders"):
        found_for(model(tmp_path / "elsewhere"), tmp_path)


def test_a_model_that_was_saved_again_in_its_place_keeps_its_feeds(tmp_path):
    writer_in(tmp_path).add(Identity.of_files(model(tmp_path / "det")), NPZ)
    assert found_for(model(tmp_path / "det", fill=2), tmp_path) == "det"


def test_a_program_built_in_memory_is_found_by_its_feeds(tmp_path):
    writer = writer_in(tmp_path)
    writer.add(Identity(None, "a", is_saved=False), npz_of({"image": np.ones(1)}))
    writer.add(Identity(None, "b", is_saved=False), NPZ)
    assert found_for(model(tmp_path / "det"), tmp_path) == "program-2"


def test_recorded_feeds_need_not_have_the_declared_shape(tmp_path):
    path = model(tmp_path / "det")
    writer_in(tmp_path).add(Identity.of_files(path), npz_of({"x": np.ones((2, 3, 4), "float32")}))
    (recorded,) = recorded_models(tmp_path / "feeds")
    assert read_feeds(recorded.files[0], read_program(path).feeds())["x"].shape == (2, 3, 4)


@fuzzing
@given(damaged_json(json.dumps(asdict(Identity("/det/inference.pdmodel", "a")))))
def test_a_damaged_manifest_is_read_or_refused(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("recording")
    writer_in(folder).add(Identity(None, "a"), NPZ)
    (folder / "feeds" / "program" / MANIFEST_NAME).write_bytes(data)
    with suppress(InputError):
        assert found_for(model(folder / "det"), folder) == "program"
