from types import SimpleNamespace

import numpy as np
import pytest

from ampify.core.formats.arrays import Lod
from ampify.core.training.strategies.pipeline import label_noise
from ampify.core.training.strategies.pipeline.label_noise import LabelNoise

from support.exact_auc import exact_auc
from support.parties import ads_columns, convert_apart
from support.splitting import train_here

SAMPLES, WIDTH = 256, 16


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr(label_noise, "os", SimpleNamespace(urandom=np.random.default_rng(0).bytes))


def binary(rng, share, spread):
    """A row's gradient is its error, times a direction that varies by `spread`."""
    label = rng.random((SAMPLES, 1)) < share
    direction = 1 + spread * rng.normal(size=(SAMPLES, WIDTH))
    return (share - label) * direction, label.astype(np.float32)


def classes(rng):
    label = rng.integers(0, 10, (SAMPLES, 1))
    return (0.1 - np.eye(10)[label[:, 0]]) @ np.eye(10, WIDTH), label


def quantity(rng):
    label = 5 + rng.normal(size=(SAMPLES, 1))
    return (5 - label) * np.ones(WIDTH), label


KINDS = {
    "balanced": lambda rng: binary(rng, 0.5, 0.5),
    "rare": lambda rng: binary(rng, 0.03, 0.5),
    "rare and scattered": lambda rng: binary(rng, 0.05, 20),
    "classes": classes,
    "quantity": quantity,
}


def sent_through(noise, kind, batches=400):
    rng, found = np.random.default_rng(0), []
    for _ in range(batches):
        clean, label = KINDS[kind](rng)
        sent = noise.protected({"g": clean}, {"label": label}, SAMPLES, 1.0)["g"]
        found.append((clean, sent, label[:, 0]))
    return map(np.concatenate, zip(*found, strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_the_default_noise_hides_what_the_clean_gradients_tell(kind):
    clear, noisy = LabelNoise(0), LabelNoise(1)
    clean, sent, _ = sent_through(clear, kind, batches=10)
    assert np.array_equal(clean, sent) and clear.leak() > 0.95
    sent_through(noisy, kind)
    assert noisy.leak() <= 0.65


@pytest.mark.parametrize("kind", ["balanced", "rare"])
def test_an_attacker_who_is_given_half_of_the_labels_does_no_better_than_is_reported(kind):
    _, sent, label = sent_through(noise := LabelNoise(1), kind)
    features, half = np.column_stack([sent, (sent**2).sum(1), np.ones(len(sent))]), len(sent) // 2
    fitted = np.linalg.lstsq(features[:half], label[:half], rcond=None)[0]
    assert 0.55 < exact_auc(features[half:] @ fitted, label[half:]) < noise.leak() + 0.035


def test_more_noise_leaks_less_and_none_is_biased():
    clean, sent, label = sent_through(noise := LabelNoise(3), "balanced")
    assert 0.52 < noise.leak() < 0.57
    assert abs((sent - clean)[label == 1].mean()) < 0.15


@pytest.mark.parametrize("size", [1, 2])
def test_the_line_on_which_a_tiny_batch_lies_does_not_tell_its_class(size):
    noise, guesses = LabelNoise(1), []
    clean, label = (
        np.concatenate(parts)
        for parts in zip(*(classes(np.random.default_rng(n)) for n in range(4)), strict=True)
    )
    lines = (0.1 - np.eye(10)) @ np.eye(10, WIDTH)
    for first in range(0, len(clean), size):
        rows = slice(first, first + size)
        sent = noise.protected({"g": clean[rows]}, {"label": label[rows]}, size, 1.0)["g"]
        guesses += np.abs(sent @ lines.T).argmax(axis=1).tolist()
    # Chance is 0.1.
    assert np.mean(guesses == label[:, 0]) < 0.2


def test_an_overflow_does_not_show_its_rows():
    clean, label = binary(np.random.default_rng(0), 0.5, 0.5)
    clean[label[:, 0] == 1] = np.inf
    assert np.isnan(LabelNoise(1).protected({"g": clean}, {"y": label}, SAMPLES, 1.0)["g"]).all()


def test_rows_whose_labels_are_not_known_hide_a_rare_class_too():
    rng, noise = np.random.default_rng(0), LabelNoise(1)
    batches = [KINDS["rare"](rng) for _ in range(200)]
    sent = np.concatenate([noise.protected({"g": g}, {}, SAMPLES, 1.0)["g"] for g, _ in batches])
    assert exact_auc(-sent.sum(axis=1), np.concatenate([label for _, label in batches])) < 0.65


def test_a_sequences_gradient_gets_noise_and_keeps_its_offsets():
    clean, noise = Lod(np.ones((5, 2), np.float32), ((0, 2, 5),)), LabelNoise(1)
    sent = noise.protected({"g": clean}, {"label": np.array([0, 1])}, 2, 1.0)["g"]
    assert sent.offsets == clean.offsets and (sent.values != 1).all()
    assert noise.leak() is None


@pytest.mark.slow
@pytest.mark.parametrize("bias", [0, -3.5], ids=["balanced", "rare"])
def test_the_default_keeps_two_thirds_of_what_the_other_party_adds(tmp_path, bias):
    convert_apart(tmp_path)
    own, held_out = ads_columns(300_000, bias=bias), ads_columns(20_000, 1, bias)

    def trained(hides=(), **options):
        for stem, columns in (("train", own), ("test", held_out)):
            np.savez(tmp_path / stem, **columns | {name: 0 * columns[name] for name in hides})
        files = {"data": str(tmp_path / "train.npz"), "eval_data": str(tmp_path / "test.npz")}
        return train_here(tmp_path / "joint", batch_size=1024, steps=None, **files, **options)[0]

    alone, clear, noisy = trained(["user", "ad"]), trained(), trained(label_privacy="on")
    assert noisy.details["label_leak_auc"] <= 0.65 < 0.99 < clear.details["label_leak_auc"]
    added = clear.eval["auc"] - alone.eval["auc"]
    assert added > 0.1 and noisy.eval["auc"] - alone.eval["auc"] >= added * 2 / 3
