import csv

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from xxhash import xxh64_intdigest

from ampify.core.data.batches import open_source
from ampify.core.data.readers.hashing import hash_words
from ampify.core.data.schema import Schema, keys_in
from ampify.core.errors import InputError
from ampify.core.formats.arrays import Lod
from ampify.core.ir.model import Cell, Value
from ampify.core.options.train import ReadingOptions
from ampify.core.options.transforms import Hash

from support.paths import ROOT

HASH = Hash("tags", 1000, 0)
ONE, THREE, PADDED = (-1, 1), (-1, 3), (-1, -1)


def id_of(word):
    return xxh64_intdigest(word.encode(), xxh64_intdigest(b"tags")) % 999 + 1 if word else 0


def ids_of(*rows):
    return [[id_of(word) for word in row] for row in rows]


def schema_of(shape, lod_level=0, transform=HASH):
    feeds = [Value(Cell("tags"), "int64", shape, lod_level=lod_level)]
    feeds.append(Value(Cell("x"), "float32", ONE))
    return Schema(feeds, transforms={"tags": transform} if transform else {})


def first_batch(path, schema, **options):
    return next(open_source([str(path)], schema, 64, ReadingOptions(**options)).batches())


def read(path, shape, lod_level=0, **options):
    """Each sample's ids."""
    found = first_batch(path, schema_of(shape, lod_level), **options)["tags"]
    if isinstance(found, Lod):
        return [part.tolist() for part in np.split(found.values[:, 0], found.offsets[0][1:-1])]
    return found.tolist()


def saved(folder, format, cells):
    path, x = folder / f"data.{format}", [0.5] * len(cells)
    if format == "parquet":
        pq.write_table(pa.table({"tags": cells, "x": x}), path)
    elif format == "npz":
        np.savez(path, tags=cells, x=x)
    elif format == "csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("tags", "x"), *zip(cells, x, strict=True)])
    elif format == "slots":
        path.write_text("".join(f"tags:{cell} x:0.5\n" for cell in cells), "utf-8")
    elif format == "multislot":
        path.write_text("".join(f"1 {cell} 1 0.5\n" for cell in cells), "utf-8")
    else:
        path = folder / f"made{len(list(folder.iterdir()))}.py"
        batch = {"tags": cells, "x": x}
        path.write_text(f"def batches(rank, trainers):\n    yield {batch!r}\n", "utf-8")
        return f"{path}:batches"
    return path


def test_the_manuals_vectors_are_what_the_reader_gives():
    manual = (ROOT / "docs" / "features.md").read_text("utf-8").partition("### Test vectors")[2]
    rows = [line.replace("`", "").split("|")[1:-1] for line in manual.splitlines() if "| `" in line]
    assert len(rows) >= 4
    for salt, word, seed, *ids in ([cell.strip() for cell in row] for row in rows):
        transforms = Hash(salt), Hash(salt, 1000), Hash(salt, 1000, 0)
        assert [str(hash_words(pa.array([word]), each)[0]) for each in transforms] == ids
        assert int(seed, 16) == xxh64_intdigest(salt.encode())


def test_no_word_gets_the_padding_id_and_every_other_row_is_used():
    words = pa.array(list(map(str, range(500))))
    for padding in (0, 2, 4):
        assert set(hash_words(words, Hash("a", 5, padding))) == set(range(5)) - {padding}


@pytest.mark.parametrize("format", ["csv", "parquet", "npz", "slots", "multislot", "generator"])
def test_an_id_is_the_same_as_text_and_as_a_number(format, tmp_path):
    options = {"slots": ("tags", "x")} if format == "multislot" else {}
    for cells in (["7", "0", "-3"], [7, 0, -3], [7.0, 0.0, -3.0]):
        assert read(saved(tmp_path, format, cells), ONE, **options) == ids_of("7", "0", ["-3"])
    words = ["007", "68fd1e64", "1e3", "é", "a|b"]
    assert read(saved(tmp_path, format, words), ONE, **options) == ids_of(*zip(words))


@pytest.mark.parametrize("format", ["csv", "parquet", "npz", "slots", "generator"])
def test_lists_are_split_and_what_is_missing_is_padding(format, tmp_path):
    path = saved(tmp_path, format, ["Action|Sci-Fi", "", "a^b,c", "['a','7.0']"])
    rows = ["Action", "Sci-Fi"], [""], "abc", "a7"
    assert read(path, ONE, lod_level=1) == ids_of(*rows)
    padded = ids_of(*([*row, "", ""][:3] for row in rows))
    assert read(path, PADDED) == read(path, THREE) == padded


@pytest.mark.parametrize(("keep", "words"), [("first", "abc"), ("last", "bcd")])
def test_a_long_list_keeps_the_words_that_are_asked_for(keep, words, tmp_path):
    schema = schema_of(THREE, transform=Hash("tags", 1000, 0, keep))
    batch = first_batch(saved(tmp_path, "csv", ["a|b|c|d", "e"]), schema)
    assert batch["tags"].tolist() == ids_of(words, ["e", "", ""])


def test_parquet_has_lists_nulls_flags_and_keys_of_64_bits(tmp_path):
    def column(cells, *shape):
        return read(saved(tmp_path, "parquet", cells), *shape)

    assert column([["a", "b c"], None, []], ONE, 1) == ids_of("abc", [""], [""])
    assert column([["New York", None, "b"]], THREE) == ids_of(["New York", "", "b"])
    assert column([True, None, False], ONE) == ids_of("1", [""], "0")
    assert column(["Zu\u0308rich", "a\xa0b"], ONE) == ids_of(["Zürich"], ["a b"])
    assert column([1.5, float("nan")], ONE) == ids_of(["1.5"], [""])
    assert column(pa.array([2**64 - 1], pa.uint64()), ONE) == ids_of([str(2**64 - 1)])
    assert read(saved(tmp_path, "csv", [" New York ", "True"]), ONE) == ids_of(["New York"], "1")


def test_what_cannot_be_hashed_as_it_was_meant_is_refused(tmp_path):
    (latin := tmp_path / "latin.csv").write_bytes("tags,x\né,1\n".encode("latin-1"))
    for path, shape, cause in [
        (latin, ONE, "not UTF-8"),
        (saved(tmp_path, "parquet", [2.0**60]), ONE, "lost digits"),
        (saved(tmp_path, "csv", ["a|b|c|d"]), THREE, "has 4 values"),
        (saved(tmp_path, "npz", [[5, 6], [5, 0]]), PADDED, "could be padding"),
    ]:
        with pytest.raises(InputError, match=cause):
            read(path, shape)


@pytest.mark.parametrize("format", ["csv", "parquet", "npz", "slots"])
def test_text_for_a_feed_that_is_not_hashed_names_the_option(format, tmp_path):
    with pytest.raises(InputError, match="--feature tags=hash") as refusal:
        first_batch(saved(tmp_path, format, ["68fd1e64"]), schema_of(ONE, transform=None))
    assert "skip" not in str(refusal.value)


@pytest.mark.parametrize("format", ["csv", "parquet", "npz", "slots"])
def test_a_hashed_feed_tells_groups_apart_though_their_ids_collide(format, tmp_path):
    schema = schema_of(ONE, transform=Hash("tags", 2, 0)).with_key("tags")
    batch = first_batch(saved(tmp_path, format, ["a", "b", "a", "7"]), schema)
    a, b, again, seven = keys_in(batch, "tags").ravel()
    assert (set(batch["tags"].ravel()), a == again != b, seven) == ({1}, True, 7)
