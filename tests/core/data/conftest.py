import pytest

from ampify.core.data import epoch_schedule, epochs
from ampify.core.data.readers import npz, parquet, text


@pytest.fixture
def small_pieces(monkeypatch):
    """A few hundred samples are then read as large data is."""
    monkeypatch.setattr(text, "_PIECE_BYTES", 100)
    for reader in (text, parquet, npz):
        monkeypatch.setattr(reader, "BLOCK_BYTES", 200)
    monkeypatch.setattr(epoch_schedule, "_SMALL_BYTES", 0)
    monkeypatch.setattr(epochs, "_WINDOW_BYTES", 2000)
    monkeypatch.setattr(epochs, "_MOST_RUNS", 16)
    monkeypatch.setattr(epochs, "_PARTS_A_SHARD", 16)
