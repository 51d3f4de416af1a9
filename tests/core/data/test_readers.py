import gzip
import os
import random
from decimal import Decimal
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ampify.core.data.batches import open_data
from ampify.core.data.readers import lines
from ampify.core.errors import InputError
from ampify.core.formats.arrays import Lod
from ampify.core.ir.model import Cell, Value
from ampify.core.options.train import ReadingOptions

from support.data_files import FORMATS, TEXT_FORMATS, text_of, write_samples
from support.text_programs import program_of

FEEDS = [
    Value(Cell("label"), "int64", (-1, 1)),
    Value(Cell("tags"), "int64", (-1, 1), lod_level=1),
    Value(Cell("dense"), "float32", (-1, 2)),
]
ORDER = "label,tags,dense"
SAMPLES = [
    {"label": [n % 2], "tags": list(range(n, 2 * n + 1)), "dense": [n / 4, -1.5]} for n in range(12)
]


def opened(path, feeds=FEEDS, limits=None, **options):
    return open_data(str(path), feeds, 5, limits, ReadingOptions(**options))


def read(path, feeds=FEEDS, limits=None, **options):
    def rows(tensor):
        if isinstance(tensor, Lod):
            return [tensor.values[a:b].ravel().tolist() for a, b in pairwise(tensor.offsets[0])]
        return tensor.tolist()

    return [
        dict(zip(batch, row, strict=True))
        for batch in opened(path, feeds, limits, **options).batches()
        for row in zip(*map(rows, batch.values()), strict=True)
    ]


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "data").write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / "data"

    return write


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["part", "part.gz"])
def test_each_format_is_recognised_and_read(format, name, tmp_path):
    assert read(write_samples(tmp_path / name, SAMPLES, format), slots=ORDER) == SAMPLES


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("count", [1, 40])
def test_large_keys_keep_their_bits(format, count, tmp_path):
    samples = [{"label": [1], "tags": [2**64 - 1, 2**63, 2**63 - 1], "dense": [0.5, 1.0]}] * count
    found = read(write_samples(tmp_path / "part", samples, format), slots=ORDER)
    assert [sample["tags"] for sample in found] == [[-1, -(2**63), 2**63 - 1]] * count


def test_signed_and_unsigned_keys_and_spelled_out_labels_mix(file):
    found = read(file(f"label:1.0 tags:-{2**63} tags:{2**64 - 2} tags:+7 dense:1e-1 dense:+2"))
    assert found == [{"label": [1], "tags": [-(2**63), -2, 7], "dense": [np.float32(0.1), 2]}]


@pytest.mark.parametrize("format", TEXT_FORMATS)
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n", "\n \t\n\n"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", "  ").replace("\n", " \n"),
        str.rstrip,
    ],
)
def test_how_a_file_was_saved_changes_nothing(format, saved, file):
    assert read(file(saved(text_of(SAMPLES, format))), slots=ORDER) == SAMPLES


def test_slots_come_in_any_order_and_may_be_missing_or_unknown(file):
    assert read(file("tags:4 url:a:b dense:1 label:1 dense:2 tags:5\nlabel:0 other:x\n")) == [
        {"label": [1], "tags": [4, 5], "dense": [1, 2]},
        {"label": [0], "tags": [0], "dense": [0, 0]},
    ]


def test_a_missing_show_counts_one(file):
    feeds = [FEEDS[0], Value(Cell("show"), "int64", (-1, 1))]
    assert read(file("label:0\n"), feeds) == [{"label": [0], "show": [1]}]


def test_sequences_without_offsets_are_padded_to_the_longest_of_the_batch(file):
    found = read(file("h:1 h:2 h:3\nh:4\n"), [Value(Cell("h"), "int64", (-1, -1))])
    assert found == [{"h": [1, 2, 3]}, {"h": [4, 0, 0]}]


def test_other_names_are_mapped_to_feeds(file):
    feeds = [FEEDS[0], *(Value(Cell(f"C{n}"), "int64", (-1, 1)) for n in (1, 2)), FEEDS[2]]
    path = file("click:1 1:7 2:8 f:0.5 f:2\n")
    with pytest.raises(InputError, match=r"nothing for label, C1, C2, dense.\nIt has click, 1, 2"):
        read(path, feeds)
    expected = [{"label": [1], "C1": [7], "C2": [8], "dense": [0.5, 2]}]
    assert read(path, feeds, slots="click=label,1..2=C1..C2,f=dense") == expected
    assert read(path, feeds, slots="label=click,C1..C2=1..2,f") == expected
    with pytest.raises(InputError, match="which feed click is"):
        read(path, feeds, slots="click,1,2,f")
    with pytest.raises(InputError, match="takes C1 away"):
        read(file("C1:7 C2:8 dense:0.5 dense:2"), feeds[1:], slots="1..2=C1..C2")


def test_an_id_that_a_few_lines_lack_is_a_warning(file):
    [warning] = opened(file("label:1 dense:1 dense:2")).warnings
    assert "has no tags" in warning


def test_an_id_slot_that_no_line_has_is_refused_and_a_rare_one_is_not(file):
    feeds = [*FEEDS, Value(Cell("user"), "int64", (-1, 1))]
    lines = "label:1 user:3 dense:1 dense:2\n" * 20_000
    with pytest.raises(InputError, match=r"nothing for tags(?s:.*)--slots =tags"):
        opened(file(lines), feeds=feeds)
    assert not opened(file(lines), feeds=feeds, slots="=tags").warnings
    assert not opened(file(lines + "label:1 tags:7"), feeds=feeds).warnings


def test_numbered_slots_that_fit_both_ways_need_the_flag(file):
    feeds = [Value(Cell(name), "int64", (-1, 1)) for name in "12"]
    with pytest.raises(InputError, match="--data-format slots-reversed"):
        read(file("1:2 2:1\n"), feeds)
    assert read(file("1:2 2:1\n"), feeds, data_format="slots-reversed") == [{"1": [2], "2": [1]}]
    assert read(file("70:2 80:1\n"), feeds) == [{"1": [80], "2": [70]}]


def test_multislot_needs_its_order_unless_the_widths_tell(file):
    assert read(file("2 1 2 1 0\n"), FEEDS[::2]) == [{"label": [0], "dense": [1, 2]}]
    with pytest.raises(InputError, match="List them with --slots"):
        read(file("1 0 1 7 2 1 2\n"))
    with pytest.raises(InputError, match="leaves out tags"):
        read(file("1 0 1 7 2 1 2\n"), slots="label,tag,dense")


def test_a_pir_program_gives_multislot_its_order(file):
    program = program_of("b = feed([-1, 1])\na = feed([-1, 1])\nc = add(a, b)", "pir")
    data = open_data(str(file("1 7 1 8\n")), program.feeds(), 4, program=program)
    assert (next(data.batches())["a"], data.warnings) == (
        8,
        ["without --slots, the slots were read as b, a"],
    )


def test_multislot_skips_slots_that_are_no_feeds(file):
    found = read(file("1 ins-7 1 1 1 9 2 1 2\n" * 20), slots=f"instance,{ORDER}")
    assert found == [{"label": [1], "tags": [9], "dense": [1, 2]}] * 20


def test_multislot_lines_of_one_length_may_differ_in_their_counts(file):
    feeds = [FEEDS[1], Value(Cell("more"), "int64", (-1, 1), lod_level=1)]
    found = read(file("1 5 2 1 6\n2 5 2 1 6\n" * 10), feeds, slots="tags,more")
    assert found == [{"tags": [5], "more": [1, 6]}, {"tags": [5, 2], "more": [6]}] * 10


@pytest.mark.parametrize(
    ("text", "slots"),
    [
        ('title,dense,tags,label\n"a, ""b""","[0.5, 0]",3|4,1\n,,,\n', ""),
        ("dense_1; dense_0 ;tags;label\n;0.5;3 4;1\n", ""),
        ("y\tI1\tI2\ttags\n1\t0.5\t0\t3,4\n", "y=label,I1..I2=dense"),
        ("LABEL,Tags,Dense 0,Dense 1\n1,3 4,0.5,0\n", ""),
        ("1,0.5,0,3 4\n", "label,dense,dense,tags"),
        ("sep=;\nlabel;tags;dense_0;dense_1\nTrue;3,4;0,5;FALSE\n", ""),
        ("sep=|\nlabel|tags|dense\n1|3 4|0.5 0\n", ""),
        ("Clicks, by label,,\nMade: 12:30\n\nlabel,tags,dense\n1,3 4,0.5 0\n", ""),
        ("label,tags,dense\n1.000e+00,3.0e+00 4,5.0e-01 0\n", ""),
        ("at,label,tags,dense_0,dense_1\n12:30,1,3|4,0.5,0\n", ""),
    ],
)
def test_csv_as_people_write_it(text, slots, file):
    assert read(file(text), slots=slots) == [{"label": [1], "tags": [3, 4], "dense": [0.5, 0]}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("label;tags;dense\n1;3;0,5 2\n1;3;0,5 2,5\n", "could be a decimal comma"),
        ("label;tags;dense_0;dense_1\n1;3;1,250;2\n", "decimal comma and a thousands separator"),
        ("label;tags;dense_0;dense_1\n1;3;1.250;0,5\n", "decimal comma and a thousands separator"),
        ("label,tags,dense\n1,1.23457E+11,1 2\n", "no whole number"),
    ],
)
def test_an_ambiguous_number_is_not_guessed(text, cause, file):
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        read(file(text))


@pytest.mark.usefixtures("small_pieces")
def test_a_quoted_cell_may_run_over_several_lines(file):
    rows = [f'{n % 2},"a ""b""\r\n{"c" * n}\n",{n},"\u22121\n2"\n' for n in range(40)]
    path = file("".join(["label,title,tags,dense\n", *rows, '1,"stray,2,3 4\n']))
    expected = [{"label": [n % 2], "tags": [n], "dense": [-1, 2]} for n in range(40)]
    assert read(path, max_bad_lines=1) == expected
    with pytest.raises(InputError, match="line 162: a quote is not closed"):
        read(path)


def test_one_plain_decimal_comma_settles_those_of_its_file(file):
    [sample] = read(file("label;tags;dense_0;dense_1\n1;3;1,250;0,5\n"))
    assert sample["dense"] == [1.25, 0.5]


def test_merged_slots_fill_their_feed_by_name(file):
    path = file("label:1 tags:1 D2:2 D1:1\nD2:4 label:0 tags:1\n")
    assert [sample["dense"] for sample in read(path, slots="D1..D2=dense")] == [[1, 2], [0, 4]]
    with pytest.raises(InputError, match="has no D3, which --slots makes a part of dense"):
        read(path, slots="D2..D3=dense")


@pytest.mark.parametrize("format", ["slots", "slots-reversed", "csv", "parquet"])
def test_a_hive_folder_gives_its_column(format, tmp_path):
    for value in ("7", "__HIVE_DEFAULT_PARTITION__"):
        path = tmp_path / "day=1" / f"tags={value}" / "part"
        write_samples(path, [{"label": [1], "dense": [0.5, 2.0]}], format)
    assert [sample["tags"] for sample in read(tmp_path)] == [[7], [0]]


@pytest.mark.parametrize("format", ["slots", "csv", "parquet"])
@pytest.mark.parametrize("name", ["label", "tags", "dense"])
def test_a_later_file_is_held_to_the_same_slots(format, name, tmp_path):
    write_samples(tmp_path / "a", SAMPLES, format)
    renamed = [{"x" if slot == name else slot: v for slot, v in s.items()} for s in SAMPLES[:2]]
    write_samples(tmp_path / "b", renamed, format)
    with pytest.raises(InputError, match=f"b has no(thing for| slot) {name}.*\nIt has x"):
        opened(tmp_path)
    assert len(read(tmp_path, slots=f"={name}")) == len(SAMPLES) + 2


def test_a_slot_that_every_file_calls_otherwise_is_refused(file):
    with pytest.raises(InputError, match=r"nothing for tags.\nIt has tag"):
        opened(file("label:1 tag:3 dense:1 dense:2\n" * 100))


def test_a_slot_may_first_appear_late_in_a_file(tmp_path):
    write_samples(tmp_path / "a", SAMPLES, "slots")
    (tmp_path / "b").write_text("label:1 dense:1 dense:2\n" * 6000 + "label:1 tags:3\n")
    assert opened(tmp_path).warnings == []


@pytest.mark.parametrize("format", FORMATS)
def test_a_stray_file_is_refused_before_any_batch(format, tmp_path):
    write_samples(tmp_path / "part", SAMPLES, format)
    (tmp_path / "schema.pbtxt").write_text('feature {\n  name: "user"\n}\n')
    with pytest.raises(InputError, match=r"schema\.pbtxt"):
        opened(tmp_path, slots=ORDER)


@pytest.mark.parametrize(
    "column",
    [
        pa.array(["3", None], pa.string_view()),
        pa.array([b"3", None]),
        pa.array([b"3", None], pa.binary(1)),
        pa.array([[b"3"], []], pa.large_list(pa.large_binary())),
        pa.array(np.float16([3, 0])),
        pa.array([Decimal(3), Decimal(0)], pa.decimal128(20, 10)),
        pa.array(["3", "0"]).dictionary_encode(),
    ],
    ids=lambda column: str(column.type),
)
def test_parquet_columns_of_any_numeric_or_text_type(column, tmp_path):
    columns = {"label": [1, 1], "tags": column, "dense_0": column, "dense_1": [1, 1]}
    pq.write_table(pa.table(columns), tmp_path / "part")
    assert read(tmp_path) == [{"label": [1], "tags": [n], "dense": [n, 1]} for n in (3, 0)]


@pytest.mark.parametrize("text", ["", " \n", "label,tags,dense\n"])
def test_data_without_samples_is_refused(text, file):
    with pytest.raises(InputError, match="holds no samples"):
        opened(file(text))


def test_each_csv_has_its_own_header(tmp_path):
    write_samples(tmp_path / "a", SAMPLES[:3], "csv")
    write_samples(tmp_path / "b", [dict(reversed(s.items())) for s in SAMPLES[3:]], "csv")
    assert read(tmp_path) == SAMPLES


def test_parquet_takes_flags_nulls_and_text(tmp_path):
    columns = {"label": [True, None], "tags": ["7 8", None], "dense_0": [1, 2]}
    pq.write_table(pa.table(columns | {"dense_1": [None, 0.5]}), tmp_path / "part")
    assert read(tmp_path) == [
        {"label": [1], "tags": [7, 8], "dense": [1, 0]},
        {"label": [0], "tags": [0], "dense": [2, 0.5]},
    ]


@pytest.mark.parametrize(
    ("format", "line", "cause"),
    [
        ("slots", "label:1 tags", "'tags' is not slot:value"),
        ("slots", "label:x", "label has 'x', which is no whole number"),
        ("slots", "label:", "label has '', which is no whole number"),
        ("slots", "label:0.5", "label has '0.5', which is no whole number"),
        ("slots", f"tags:{2**64}", "no whole number of 64 bits"),
        ("slots", "tags:100", "tags has '100', for a table of 100 rows"),
        ("slots", "dense:1", "dense has 1 values, and takes 2"),
        ("slots", "dense:1 dense:nan", "dense has 'nan', which is no finite number"),
        ("slots", "other:1", "none of the program's slots"),
        ("slots-reversed", "1:label 1:label", "label has 2 values, and takes 1"),
        ("multislot", "1 1 1 5", "it ends before dense"),
        ("multislot", "1 1 1 5 2 1", "dense should have 2 values, and the line has 1 left"),
        ("multislot", "1 1 0 2 1 1", "the count of tags is '0'"),
        ("multislot", "1 1 1 5 2 1 1 9", "'9' follows the last slot, dense"),
        ("multislot", "1 1 1 5 2 1 1e99", "no finite number"),
        ("csv", "1,2", "it has 2 cells, not 3"),
        ("csv", '1,"2,3 4', "a quote is not closed"),
        ("csv", "1,2,3 x", "dense has 'x'"),
    ],
)
def test_a_bad_line_is_named_or_skipped(format, line, cause, file):
    good = text_of(SAMPLES, format).splitlines()
    path = file("\n".join([*good[:7], "", line, *good[7:]]))
    with pytest.raises(InputError, match=f"{path}, line 9: .*{cause}.*\n.*--max-bad-lines"):
        read(path, limits={"tags": 100}, slots=ORDER)
    assert read(path, limits={"tags": 100}, slots=ORDER, max_bad_lines=1) == SAMPLES


def test_a_line_past_the_limit_is_refused(file, monkeypatch):
    monkeypatch.setattr(lines, "LINE_BYTES", 1000)
    with pytest.raises(InputError, match="line 2: it is longer than 1,000"):
        read(file(gzip.compress(b"label:1\n" + b"x" * 10**6)))


def test_parquet_with_damaged_column_metadata_is_refused(tmp_path):
    pq.write_table(pa.table({"label": [1]}), path := tmp_path / "part")
    # In the footer's schema, an optional column becomes a required one, which has fewer levels.
    path.write_bytes(path.read_bytes().replace(b"\x25\x02\x18\x05label", b"\x25\x00\x18\x05label"))
    with pytest.raises(InputError, match="not a valid Parquet file"):
        read(tmp_path, FEEDS[:1])


def test_parquet_rows_past_the_limit_are_refused(tmp_path):
    tags = pa.ListArray.from_arrays([0, 2**22 + 1], np.zeros(2**22 + 1, np.int8))
    pq.write_table(pa.table({"tags": tags}), tmp_path / "part")
    with pytest.raises(InputError, match="values a row"):
        read(tmp_path, FEEDS[1:2])


@pytest.mark.parametrize("format", [*FORMATS, "gzip"])
def test_damaged_files_are_read_or_refused(format, tmp_path):
    path = tmp_path / ("part.gz" if format == "gzip" else "part")
    samples = [SAMPLES[1]] * 12 if format == "multislot" else SAMPLES
    whole = write_samples(path, samples, format.replace("gzip", "slots")).read_bytes()
    pieces = [b"", b'"', b":", b",", b"\n", b" ", b"\0", b"\xff", b"-", b"9" * 30, b"\xc2\xb2"]
    chance, refused = random.Random(format), 0
    for _ in range(int(os.environ.get("AMPIFY_FUZZ_EXAMPLES", "80"))):
        data = bytearray(whole)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(data))
            piece = chance.choice([*pieces, chance.randbytes(2)])
            data[at : at + (len(piece) if format == "parquet" else chance.randint(0, 3))] = piece
        path.write_bytes(data)
        try:
            found = read(path, slots=ORDER, max_bad_lines=chance.choice([0, 100]))
        except InputError:
            refused += 1
        else:
            assert all(len(s["dense"]) == 2 and s["tags"] for s in found)
    assert refused
