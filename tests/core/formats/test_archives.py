import gzip
import io
import tarfile
from contextlib import suppress

import pytest
from hypothesis import given

from ampify import core
from ampify.core import InputError
from ampify.core.formats import archives, limits
from ampify.core.formats.archives import unpacked

from support.damage import damaged_bytes, fuzzing
from support.paths import SAMPLES
from support.snapshots import snapshot

CNN = snapshot(SAMPLES / "cnn" / "desc")


def tar_of(files, **fields):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, data in files.items() if isinstance(files, dict) else files:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            for field, value in fields.items():
                setattr(member, field, value)
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def refusal(data, folder):
    (folder / "model.tar").write_bytes(data)
    with pytest.raises(InputError) as caught:
        core.convert(folder / "model.tar", folder / "out")
    assert list(snapshot(folder)) == ["model.tar"]
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "prefix", "pack"),
    [("x.tar", "det_infer/", bytes), ("det_infer.tar.gz", "./", gzip.compress)],
)
def test_an_archive_converts_as_its_folder_does(name, prefix, pack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {**CNN, "._inference.pdmodel": b"\0\5\26\7", "keys.txt": b"a\nb\n"}
    files = {prefix + file: data for file, data in files.items()} | {"._det_infer": b"\0\5"}
    (tmp_path / name).write_bytes(pack(tar_of(files)))
    written = snapshot(core.convert(name).output)
    assert written == snapshot(tmp_path / "det_infer_amp")
    expected = snapshot(core.convert(SAMPLES / "cnn" / "desc", "plain").output)
    assert written.keys() == {*expected, "keys.txt"}
    assert all(written[file] == expected[file] for file in CNN)
    assert core.inspect(name).report["coverage"] == 0


@pytest.mark.parametrize("name", ["../up", "a/../../up", "{folder}/up", "a\\..\\up"])
def test_a_name_cannot_lead_out_of_the_archive(name, tmp_path):
    data = tar_of({**CNN, name.format(folder=tmp_path): b"x"})
    assert "outside its folder" in refusal(data, tmp_path)


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_links_and_devices_are_refused(kind, tmp_path):
    data = tar_of({"keys.txt": b""}, type=kind, linkname="../keys.txt")
    assert "a link or a device" in refusal(data, tmp_path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tar_of(CNN)[:3000], "cut short"),
        (gzip.compress(tar_of(CNN))[:-8] + bytes(8), "CRC"),
        (b"<html>Not found</html>", "not a valid .tar"),
        (tar_of([("a", b"1"), ("a", b"2")]), "twice"),
        (gzip.compress(tar_of({"a" * 2**21: b""})), "too long"),
        (tar_of({"m/inference.pdmodel": b"\n\3abc"}), "model.tar/m/inference.pdmodel"),
        (tar_of({"m/photo.jpg": b""}), "model.tar/m holds no Paddle program"),
    ],
    ids=range(7),
)
def test_a_bad_archive_is_refused_by_its_own_name(data, cause, tmp_path):
    assert cause in refusal(data, tmp_path)


def test_an_archive_past_a_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION", 2**16)
    monkeypatch.setattr(archives, "_MOST_MEMBERS", 3)
    assert "65,536 bytes" in refusal(gzip.compress(tar_of({"a": bytes(2**20)})), tmp_path)
    assert "3 files" in refusal(tar_of(dict.fromkeys("abcd", b"")), tmp_path)


@fuzzing
@given(damaged_bytes(tar_of({"m/a": b"1", "m/" + "b" * 200: b"2"})[:3072]))
def test_a_damaged_archive_is_unpacked_or_refused(tmp_path_factory, data):
    archive = tmp_path_factory.mktemp("archive") / "model.tar"
    archive.write_bytes(data)
    with suppress(InputError), unpacked(archive) as folder:
        assert len(snapshot(folder)) <= 2
    assert list(archive.parent.iterdir()) == [archive]
