import pytest

from ampify.core import InputError

from support.converting import convert_text, converted, lines

BLOCK = """
    x = feed([-1, 4])
    w = weight([4, 4])
    a = matmul(x, w)
    b = relu(a)
    c = softmax(b)
    d = matmul(c, w)
    fetch(d)
"""
RESIDUAL = """
    x = feed([-1, 4])
    w = weight([4, 4])
    a = matmul(x, w)
    b = add(a, x)
    c = matmul(b, w)
    fetch(c)
"""
F16, F32 = "float16", "float32"


def test_o1_lowers_what_follows_from_the_white_list_and_keeps_the_black_list():
    assert converted(BLOCK) == lines("""
        x.f16 = cast(x)
        a = matmul(x.f16, w)
        b = relu(a)
        b.f32 = cast(b)
        c = softmax(b.f32)
        c.f16 = cast(c)
        d.f16 = matmul(c.f16, w)
        d = cast(d.f16)
    """)


@pytest.mark.parametrize(
    ("level", "matmul", "relu", "softmax"),
    [("O0", F32, F32, F32), ("OD", F16, F32, F32), ("O1", F16, F16, F32), ("O2", F16, F16, F16)],
)
def test_each_level_lowers_more(level, matmul, relu, softmax, format, tmp_path):
    result = convert_text(BLOCK, format, tmp_path, level=level)
    assert result.precisions("matmul") == [matmul, matmul]
    assert result.precisions("relu") == [relu]
    assert result.precisions("softmax") == [softmax]
    assert result.stored("w") == matmul


@pytest.mark.parametrize(
    ("options", "add"),
    [
        ({}, F32),
        ({"promote": False}, F16),
        ({"level": "O2"}, F16),
        ({"level": "O2", "promote": True}, F32),
    ],
)
def test_promotion_decides_an_op_with_mixed_inputs(options, add, format, tmp_path):
    assert convert_text(RESIDUAL, format, tmp_path, **options).precisions("add") == [add]


def test_o2_keeps_an_unbounded_result_until_it_is_divided(format, tmp_path):
    text = """
        x = feed([-1, 4])
        w = weight([4, 4])
        a = matmul(x, w)
        e = exp(a)
        s = scale(e, bias=1.0)
        p = divide(e, s)
        y = matmul(p, w)
        fetch(y)
    """
    result = convert_text(text, format, tmp_path, level="O2")
    assert [result.precisions(kind) for kind in ("exp", "scale", "divide")] == [[F32]] * 3
    assert result.report["coverage"] == 1


@pytest.mark.parametrize("name", ["matmul", "matmul_v2"])
def test_a_black_list_takes_either_formats_name(name, format, tmp_path):
    result = convert_text(BLOCK, format, tmp_path, black_list=name)
    assert result.reasons("matmul") == ["user-black-list"] * 2
    assert "nothing was lowered" in result.report["warnings"][0]


def test_a_white_list_overrides_the_black_list(format, tmp_path):
    result = convert_text(BLOCK, format, tmp_path, white_list="softmax")
    assert result.precisions("softmax") == [F16]


def test_a_white_list_cannot_conjure_a_kernel(tmp_path):
    text = "x = feed([-1, 4])\ny = cholesky(x, upper=False)\nfetch(y)"
    result = convert_text(text, "desc", tmp_path, white_list="cholesky")
    assert result.reasons("cholesky") == ["no-kernel"]
    assert "is on your white list, but stays float32" in result.report["warnings"][0]


def test_a_misspelt_op_gets_a_suggestion(tmp_path):
    with pytest.raises(InputError, match="Did you mean softmax"):
        convert_text(BLOCK, "desc", tmp_path, black_list="sofmax")


def test_black_variables_keep_the_ops_that_touch_them(tmp_path):
    result = convert_text(BLOCK, "desc", tmp_path, black_vars=["[a]", "nothing*"])
    assert result.precisions("matmul") == [F32, F16]
    assert result.reasons("relu") == ["black-var"]
    assert result.report["warnings"] == ["--black-vars nothing* matches no variable"]


SCOPED = """
    x = feed([-1, 4])
    w = weight([4, 4])
    v = weight([4, 4])
    a = matmul(x, w, scope="/backbone/__use_fp16__/")
    b = softmax(a, scope="/backbone/")
    c = matmul(b, v, scope="/head/fc/")
    fetch(c)
"""


def test_fp16_guard_lowers_only_what_was_built_inside_it(format, tmp_path):
    result = convert_text(SCOPED, format, tmp_path, fp16_guard=True)
    assert result.precisions("matmul") == [F16, F32]


@pytest.mark.parametrize("selector", [{"scope": "head"}, {"scope": "h*/fc"}, {"vars": ["v"]}])
def test_a_region_has_its_own_level(selector, format, tmp_path):
    region = {**selector, "level": "O0", "reason": "the head is delicate"}
    result = convert_text(SCOPED, format, tmp_path, region=[region])
    assert result.precisions("matmul") == [F16, F32]
    assert "the head is delicate" in [
        op["reason"]["text"] for op in result.report["ops"] if op["reason"]
    ]


def test_a_later_region_wins_and_may_have_its_own_lists(tmp_path):
    regions = [
        {"ops": "0-9", "level": "O0"},
        {"ops": "1-2", "level": "O1", "white_list": ["softmax"]},
    ]
    result = convert_text(SCOPED, "desc", tmp_path, region=regions)
    assert result.precisions("matmul") + result.precisions("softmax") == [F16, F32, F16]


def test_feeds_and_fetches_may_change_dtype_on_request(format, tmp_path):
    result = convert_text(BLOCK, format, tmp_path, level="O2", keep_io_types=False)
    assert [tensor["dtype"] for tensor in result.report["feeds"] + result.report["fetches"]] == [
        F16
    ] * 2
    assert result.ops("cast") == []


def test_an_unknown_op_stays_fp32_and_says_so(format, tmp_path):
    result = convert_text(BLOCK.replace("relu", "my_custom_op"), format, tmp_path, level="O2")
    assert result.precisions("my_custom_op") == [F32]
    assert result.ops("my_custom_op")[0].operands()[0].dtype == F32
    assert result.reasons("my_custom_op") == ["unknown-op"]


def test_a_program_saved_without_fetch_ops_keeps_its_results(tmp_path):
    assert converted("x = feed([2, 2])\ny = matmul(x, x)") == lines("""
        x.f16 = cast(x)
        y.f16 = matmul(x.f16, x.f16)
        y = cast(y.f16)
    """)
