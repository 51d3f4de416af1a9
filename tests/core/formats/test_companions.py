import shutil

import numpy as np
import pytest

from ampify import core
from ampify.core.formats import companions
from ampify.core.formats.tensors import encode_tensor

from support.command import ampify
from support.paths import SAMPLES

NEEDED = [
    *("inference.yml", "inference.pdiparams.info", "ppocr_keys_v1.txt", "tokenizer.json"),
    *("sentencepiece.bpe.model", "labels", "id2label.pkl", "conf/tag.dic", "data/vocab.txt"),
]


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(SAMPLES / "cnn" / "desc", tmp_path / "model")


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def test_what_a_loader_needs_is_carried_and_listed_and_other_models_are_not(model, tmp_path):
    put(model, {name: name.encode() for name in NEEDED})
    others = ["rec.pdiparams", "rec.pdiparams.info", "tokenizer.onnx", "model.safetensors"]
    others += ["model_state.pdparams", "photo.jpg", "predict.py", "data/train.txt", ".env"]
    put(model, dict.fromkeys(others, b"other"))
    put(model, {"label_emb.w_0": encode_tensor(np.ones(2, "float32"))})
    shutil.copy(SAMPLES / "cnn" / "pir" / "inference.json", model / "rec.json")
    shutil.copytree(SAMPLES / "cnn" / "pir", model / "tokenizer_model")
    done = ampify("convert", model / "inference.pdmodel", "-o", tmp_path / "out")
    assert (done.code, done.err) == (0, "")
    carried, left_out = done.out.split("carried:")[1].split("left out:")
    assert all(name in carried for name in NEEDED)
    assert "model_state.pdparams" in left_out
    report = core.convert(model / "inference.pdmodel", tmp_path / "out", force=True).report
    assert sorted(report["companions"]) == sorted(NEEDED)
    assert all((tmp_path / "out" / name).read_text() == name for name in NEEDED)
    assert len(report["files"]) == len(NEEDED) + 6


def test_a_link_is_followed_only_inside_the_folder(model, tmp_path):
    put(tmp_path, {"private/vocab.txt": b"private", "model/keys.txt": b"keys"})
    (model / "vocab.txt").symlink_to(tmp_path / "private" / "vocab.txt")
    (model / "conf").symlink_to(tmp_path / "private")
    (model / "dict.txt").symlink_to("keys.txt")
    (model / "labels.txt").symlink_to("labels.txt")
    result = core.convert(model, tmp_path / "out")
    assert result.report["companions"] == ["dict.txt", "keys.txt"]
    assert result.report["warnings"] == ["not copied, as a link out of the folder: conf, vocab.txt"]
    assert not (result.output / "dict.txt").is_symlink()


def test_a_file_past_the_limit_is_left_with_a_warning(model, tmp_path, monkeypatch):
    monkeypatch.setattr(companions, "_FILE_BYTES", 4)
    put(model, {"corpus.txt": b"12345", "keys.txt": b"1234"})
    report = core.convert(model, tmp_path / "out").report
    assert report["companions"] == ["keys.txt"]
    assert report["warnings"][0].endswith("limits for such files: corpus.txt")


def test_a_dictionary_that_the_user_put_into_the_output_stays_theirs(model, tmp_path):
    output = core.convert(model, tmp_path / "out").output
    put(tmp_path, {"model/keys.txt": b"beside the model", "out/keys.txt": b"edited"})
    assert "keys.txt" not in core.convert(model, output, force=True).report["files"]
    assert (output / "keys.txt").read_bytes() == b"edited"


def test_a_training_programs_text_data_stays_behind(tmp_path):
    folder = shutil.copytree(SAMPLES / "ctr" / "desc", tmp_path / "model")
    put(folder, {"part-0.txt": b"1 2 3", "config.yaml": b"epochs: 1"})
    report = core.convert(folder, startup=folder / "startup.pdmodel", dry_run=True).report
    assert report["companions"] == ["config.yaml"]
