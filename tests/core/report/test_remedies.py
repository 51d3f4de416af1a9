"""The option that the page names for a decision changes that decision."""

import ast
import shlex

import numpy as np
import pytest

from ampify.core.report.grouping import reason_titles
from ampify.core.report.remedies import REMEDIES, Remedies, merged

from support.command import ampify
from support.in_process import in_process  # noqa: F401
from support.paths import ROOT, SAMPLES, training_programs
from support.text_programs import save_model

# Only lowered ops have these, and --black-list changes them all.
OF_LOW_OPS = {"white-list", "follows"}
CONV = 'strides=[1, 1], paddings=[0, 0], dilations=[1, 1], groups=1, data_format="NCHW"'
LAYER = "x = feed([8, 4])\nw = weight([4, 4])\nh = matmul(x, w)\n"
LAST = "\nz = matmul(y, w)\nfetch(z)"
STATISTICS = f"""
x = feed([2, 4, 3, 3])
w = weight([4, 4, 1, 1], [300.0, 180.0, -270.0])
mean = weight([4], 0.0)
variance = weight([4], 4e9)
gamma = weight([4], 1.0)
b = conv2d(x, w, {CONV})
n = relu(b)
z, mean, variance, m, s = batch_norm(n, mean, variance, gamma, gamma, is_test=True, epsilon=1e-5,
    momentum=0.9, data_format="NCHW", use_global_stats=True, trainable_statistics=False)
fetch(z)
"""
NORMED = """g = weight([4], 200.0)
n, mean, variance = layer_norm(h, g, None, epsilon=1e-5, begin_norm_axis=1)
u = weight([4, 4], [1.0, -1.0, 2.0])
a = matmul(n, u)
k = relu(a)
v = weight([4, 4], [3000.0, 3000.0, -3000.0])
y = matmul(k, v)"""
MASKED = "m = feed([8, 4])\nb = scale(m, scale=1e9, bias=-1e9)\ns = add(h, b)\ny = softmax(s)"

# A reason's code, a program that has it, the flags that it takes, and the remedy's flags.
CASES = [
    ("white-list", "y = relu(h)", "", "--black-list"),
    ("white-list", "y = softmax(h)", "--white-list softmax", "--black-list"),
    ("follows", "y = relu(h)", "--black-list tanh", "--black-list"),
    ("stored-low", "y = relu(h)", "--target cpu", "--black-list"),
    ("black-list", "y = softmax(h)", "", "--white-list"),
    ("black-list", MASKED, "", "--white-list --clamp-masks"),
    ("level", "y = relu(h)", "--level OD", "--white-list"),
    ("level", "y = relu(h)", "--level O0", "--level"),
    ("unbounded", "y = exp(h)", "", "--white-list"),
    ("fp32-only", "y = poisson(h)", "", "--white-list"),
    ("loss", "y = huber_loss(h, h, delta=1.0)", "", "--white-list"),
    ("fp32-input", "e = exp(h)\ny = relu(e)", "", "--white-list"),
    ("fp32-reader", "u = weight([8, 4])\nt = tanh(u)\ny = exp(t)", "", "--white-list"),
    ("saves-casts", "s = softmax(h)\nt = tanh(s)\ny = exp(t)", "--level O2 --black-list softmax",
     "--white-list"),
    ("square", "q = multiply(h, h)\ny = sqrt(q)", "", "--white-list"),
    ("offset", "u = scale(h, bias=2000.0)\ny = scale(u, bias=-2000.0)", "", "--white-list"),
    ("index-arithmetic",
     'n = shape(h, as_dtype="int32", as_shape=[2])\nf = cast(n, dtype="float32")\n'
     "g = scale(f, scale=0.5)\nfetch(g)\ny = relu(h)", "--level O2", "--white-list"),
    ("large-value", "s = scale(h, scale=1e6)\ny = tanh(s)", "", "--dtype"),
    ("large-value", MASKED, "--level O2", "--clamp-masks"),
    ("tiny-value", "s = scale(h, scale=1e-7)\ny = scale(s, scale=1e3)", "", "--dtype"),
    ("epsilon", "a = abs(h)\ne = scale(a, bias=1e-12)\ny = divide(h, e)", "", "--dtype"),
    ("norm-bound", NORMED, "", "--white-list"),
    ("long-sum", "f = feed([8, 131072])\nu = weight([131072, 4], 1.0)\nk = relu(f)\n"
     "s = matmul(k, u)\ny = divide(h, s)", "", "--white-list"),
    ("raw-input", "f = feed([8, 4])\nu = weight([4], [1, 0.1, 1e-6, 1])\ny = multiply(f, u)", "",
     "--white-list"),
    ("score", "y = relu(h)\nu = weight([4, 1])\nl = matmul(y, u)\np = sigmoid(l)\nfetch(p)",
     "--level O2", "--white-list"),
    ("statistics", STATISTICS, "", "--dtype"),
    ("user-black-list", "y = relu(h)", "--black-list relu,tanh", ""),
    ("black-var", "y = relu(h)", "--black-vars w", ""),
    ("fp16-guard", "y = relu(h)", "--fp16-guard", ""),
]  # fmt: skip
# Those that the tests of whole models below change.
OF_MODELS = {"no-kernel", "gradient", "region"}


def reported(*arguments):
    outcome = ampify("convert", *arguments, "--dry-run", "--json")
    assert outcome.code == 0, outcome.err
    return outcome.json


def followed(flags, remedy):
    """The command's flags, once the user has done as the remedy says."""
    flags = list(flags)
    for flag in remedy.remove:
        at = flags.index(flag.name)
        has_value = flags[at + 1 :] and not str(flags[at + 1]).startswith("--")
        rest = set(flags[at + 1].split(",")) - set(flag.values) if flag.values else ()
        flags[at : at + 1 + bool(has_value)] = [flag.name, ",".join(rest)] if rest else []
    return flags + shlex.split(remedy.option)


def is_low(op):
    return op["precision"] != "float32" or op["reason"]["code"] == "stored-low"


def having(report, code):
    return [op for op in report["ops"] if op["reason"] and op["reason"]["code"] == code]


def assert_changed(model, flags, code):
    """Follows each remedy for an op with that reason, and returns those that changed its dtype."""
    report = reported(*model, *flags)
    remedies, worked = Remedies(report, report), []
    for op in having(report, code):
        remedy = remedies.of_op(op)
        if remedy.add or remedy.remove:
            after = reported(*model, *followed(flags, remedy))["ops"][op["number"]]
            if is_low(after) != is_low(op):
                worked.append(remedy)
            else:
                # A list must move the op. Anything else lifts one reason of maybe several.
                assert "-list" not in remedy.option, (op, after)
                assert after["reason"]["code"] != code, (op, after)
    assert worked
    return worked


def codes_in_the_source():
    for path in (ROOT / "core").rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(text)) if "Reason(" in text else ():
            is_reason = isinstance(node, ast.Call) and ast.unparse(node.func) == "Reason"
            if is_reason and node.args and isinstance(node.args[0], ast.Constant):
                yield node.args[0].value


def test_every_reason_has_a_title_and_a_remedy():
    codes = set(codes_in_the_source()) - OF_LOW_OPS
    assert len(codes) > 30
    assert codes - REMEDIES.keys() == set(), "add it to REMEDIES in core/report/remedies.py"
    assert codes - reason_titles().keys() == set(), "add it to TITLES in core/report/grouping.py"


def test_every_kind_of_remedy_is_tried():
    tried = {REMEDIES.get(code) for code in {case[0] for case in CASES} | OF_MODELS}
    named = {code: r for code, r in REMEDIES.items() if callable(r) or r.add or r.remove}
    assert [code for code, remedy in named.items() if remedy not in tried] == []


@pytest.mark.parametrize(("code", "body", "flags", "names"), CASES, ids=[c[0] for c in CASES])
def test_the_named_option_changes_the_decision(code, body, flags, names, format, tmp_path):
    if names == "--dtype" and format == "desc":
        flags = "--target openvino"  # on a GPU, its matmuls have no bfloat16 kernel
    model = save_model(body if body is STATISTICS else LAYER + body + LAST, format, tmp_path)
    worked = assert_changed([model], flags.split(), code)
    assert names in {" ".join(flag.name for flag in remedy.add) for remedy in worked}


def test_the_white_list_is_not_named_for_what_statistics_keep(tmp_path):
    model = save_model(STATISTICS, "desc", tmp_path)
    report = reported(model, "--target", "onnx", "--white-list", "conv2d,batch_norm")
    kept = having(report, "statistics")
    assert {op["type"] for op in kept} >= {"conv2d", "batch_norm"}
    assert all(Remedies(report, report).of_op(op).sentence.startswith("No option") for op in kept)


def test_a_value_within_the_margin_is_not_called_too_large(tmp_path):
    body = "s = scale(h, scale=2.85e4)\ny = tanh(s)"
    report = reported(save_model(LAYER + body + LAST, "desc", tmp_path))
    texts = [op["reason"]["text"] for op in having(report, "large-value")]
    assert texts and not any("too large" in text for text in texts)


def test_bfloat16_is_not_named_for_a_value_that_is_too_large_for_it_too(tmp_path):
    report = reported(save_model(LAYER + "y = scale(h, scale=3e38)" + LAST, "pir", tmp_path))
    kept = having(report, "large-value")
    assert kept and not any(Remedies(report, report).of_op(op).add for op in kept)


def test_a_missing_kernel_names_the_dtype_that_has_one():
    model = [SAMPLES / "transformer" / "desc"]
    worked = assert_changed(model, ["--dtype", "bfloat16"], "no-kernel")
    assert {remedy.option for remedy in worked} == {"--dtype float16"}


def test_a_gradient_gets_the_remedy_of_its_forward_op(format):
    main, startup = training_programs("cnn_train", format)
    assert_changed([main, "--startup", startup], ["--black-list", "relu"], "gradient")


def test_a_region_from_data_goes_with_the_data(tmp_path):
    model = save_model(LAYER + "y = tanh(h)" + LAST, "desc", tmp_path)
    np.savez(tmp_path / "feeds.npz", x=np.full((8, 4), 1e5, "float32"))
    assert_changed([model], ["--inputs", tmp_path / "feeds.npz"], "region")


def test_a_region_of_the_users_own_is_not_blamed_on_data(tmp_path):
    model = save_model(LAYER + "y = tanh(h)" + LAST, "desc", tmp_path)
    (tmp_path / "own.toml").write_text('[[region]]\nops = "1"\nlevel = "O0"\n')
    report = reported(model, "--config", tmp_path / "own.toml")
    (op,) = having(report, "region")
    assert "leave out its [[region]]" in Remedies(report, report).of_op(op).sentence
    assert is_low(reported(model)["ops"][op["number"]])


@pytest.mark.parametrize("kind", ["inference", "no weights", "training", "split"])
def test_the_option_for_a_cast_saves_it(kind, format):
    main, startup = training_programs("cnn_train", format)
    model, flags, code = {
        "inference": (SAMPLES / "cnn" / format, [], "interface"),
        "no weights": (SAMPLES / "cnn" / format, ["--no-params"], "weight"),
        "training": (main, ["--startup", startup], "weight"),
        "split": (main, ["--startup", startup, "--servers", "2"], "weight"),
    }[kind]

    def casts(report):
        return [cast for cast in report["casts"] if cast["reason"]["code"] == code]

    report = reported(model, *flags)
    (remedy,) = merged(map(Remedies(report, report).of_cast, casts(report)))
    assert casts(reported(model, *followed(flags, remedy))) == []


def test_an_odd_type_is_quoted_for_the_shell(tmp_path):
    report = reported(save_model(LAYER + "y = exp(h)" + LAST, "desc", tmp_path))
    (op,) = having(report, "unbounded")
    option = Remedies(report, report).of_op(op | {"type": "a; b $(c)"}).option
    assert shlex.split(option) == ["--white-list", "a; b $(c)"] and "'" in option
