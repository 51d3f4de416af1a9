"""The hand-kept tables agree with the generated ones, and the API answers from both."""

import subprocess
import sys
from collections import Counter, defaultdict

import pytest

from ampify.core import ops
from ampify.core.ops.signatures import table
from ampify.core.ops.specs import hand_kept

PIR = [ops.pir_signature(name) for name in table("pir")]
DESC = [ops.desc_signature(op_type) for op_type in table("desc")]
CLASSES, ROLES = hand_kept("classes"), hand_kept("ports")
CLASSED = [kind for kinds in CLASSES["categories"].values() for kind in kinds.split()]
# PIR's builtin and control-flow ops, which the reader knows by itself.
WITHOUT_SIGNATURE = {
    *("builtin_slice", "builtin_split", "combine", "parameter", "set_parameter"),
    *("if", "yield"),
}

PORTS, ATTRS = defaultdict(set), defaultdict(set)
for pir in PIR:
    PORTS[pir.kind] |= {port.name for port in pir.inputs + pir.outputs}
    ATTRS[pir.kind] |= set(pir.attrs)
for desc in DESC:
    PORTS[desc.kind] |= {*desc.inputs.values(), *desc.outputs.values()}
    ATTRS[desc.kind] |= {desc.attrs.get(name, name) for name in desc.attr_types}


def test_every_classed_kind_has_a_signature():
    assert {*CLASSED, *CLASSES["gradients"]} - set(PORTS) == WITHOUT_SIGNATURE


def test_no_kind_is_in_two_categories():
    assert [kind for kind, count in Counter(CLASSED).items() if count > 1] == []


def test_traits_and_roles_belong_to_classed_kinds():
    lists = [*CLASSES["traits"].values(), *ROLES["dtype_attr"].values()]
    named = set(" ".join(lists).split()) | set(CLASSES["gradients"].values())
    named |= {kind for role in ("fp32", "shape", "free", "constants") for kind in ROLES[role]}
    assert named - set(CLASSED) == set()


@pytest.mark.parametrize("role", ["fp32", "shape", "free"])
def test_every_port_with_a_role_exists(role):
    listed = [(kind, port) for kind, ports in ROLES[role].items() for port in ports.split()]
    assert [(kind, port) for kind, port in listed if port not in PORTS[kind]] == []


def test_every_constant_and_dtype_attribute_exists():
    specs = map(ops.spec, CLASSED)
    named = [(s.kind, name) for s in specs for name in (*s.constants, s.dtype_attr) if name]
    missing = {(kind, name) for kind, name in named if name not in ATTRS[kind] | PORTS[kind]}
    # Programs older than either wheel hold set_value's constants in these.
    assert missing == {("set_value", "fp32_values"), ("set_value", "fp64_values")}


def test_no_port_is_both_fp32_and_free():
    specs = filter(None, map(ops.spec, list(PORTS)))
    assert [s.kind for s in specs if s.fp32_ports & s.free_ports] == []


def test_a_gradient_has_only_ports_that_its_forward_op_explains():
    unexplained = [
        (s.kind, port)
        for s in filter(None, map(ops.spec, list(PORTS)))
        if s.forward
        for port in PORTS[s.kind] - s.free_ports
        if not {port, port.removesuffix("_grad")} & PORTS[s.forward]
    ]
    assert unexplained == []


def test_program_desc_names_translate_back():
    def repeats(names):
        return len(set(names)) < len(names)

    clashes = [
        s.type
        for s in DESC
        if repeats([*s.inputs.values()])
        or repeats([*s.outputs.values()])
        or repeats([s.attrs.get(name, name) for name in {*s.attr_types, *s.attrs}])
    ]
    assert clashes == []


def test_in_place_results_name_real_ports():
    for s in PIR:
        assert set(s.inplace) <= {port.name for port in s.outputs}, s.name
        assert set(s.inplace.values()) <= {port.name for port in s.inputs}, s.name


def test_the_name_to_write_reads_back_as_the_same_kind():
    for kind in table("kinds"):
        written = [ops.pir_signature(ops.pir_name(kind)), ops.desc_signature(ops.desc_type(kind))]
        assert {s.kind for s in written if s} == {kind}


@pytest.mark.parametrize(
    ("kind", "desc_type", "pir_name"),
    [
        ("add_n", "sum", "add_n"),
        ("sum", "reduce_sum", "sum"),
        ("mean_all", "mean", "mean_all"),
        ("legacy_matmul", "matmul", "legacy_matmul"),
        ("matmul", "matmul_v2", "matmul"),
        ("matmul_grad", "matmul_v2_grad", "matmul_grad"),
        ("matmul_with_flatten", "mul", "matmul_with_flatten"),
        ("reshape", "reshape2", "reshape"),
        ("embedding", "lookup_table_v2", "embedding"),
        ("full", "fill_constant", "full"),
        ("fetch", "fetch", "fetch"),
        ("adam", "adam", "adam_"),
        ("array_write", "write_to_array", "array_write_"),
        ("multiclass_nms", "multiclass_nms", None),
    ],
)
def test_a_new_op_is_written_in_its_modern_form(kind, desc_type, pir_name):
    assert (ops.desc_type(kind), ops.pir_name(kind)) == (desc_type, pir_name)


def test_a_tensor_form_has_the_name_of_the_pir_operand_and_is_free():
    assert ops.desc_signature("scale").inputs["ScaleTensor"] == "scale"
    assert ops.pir_signature("scale").inputs[1] == ops.Port("scale", attribute="scalar")
    assert "scale" in ops.spec("scale").free_ports - ops.spec("scale").shape_ports


def test_a_gradient_inherits_its_forward_ops_roles():
    gradient = ops.spec("layer_norm_grad")
    assert (gradient.forward, gradient.category) == ("layer_norm", "black")
    assert {"scale", "scale_grad", "mean"} <= gradient.fp32_ports
    assert not {"x", "x_grad", "out_grad"} & gradient.fp32_ports
    assert ops.spec("embedding_sparse_grad").forward == "embedding"


def test_an_optimizer_keeps_all_but_its_parameter_and_gradient_in_fp32():
    low = PORTS["momentum"] - ops.spec("momentum").fp32_ports
    assert low == {"param", "grad", "param_out"}


@pytest.mark.parametrize("name", ["my_op", "my_op_grad", "relu_grad_grad", "", '":', "_grad"])
def test_an_unknown_op_has_no_answers(name):
    assert (ops.spec(name), ops.pir_signature(name), ops.desc_signature(name)) == (None,) * 3
    assert not ops.has_kernel(name, "pir", "float32")
    assert name not in ops.known_names()


@pytest.mark.parametrize(
    ("name", "format", "dtypes"),
    [
        ("matmul_v2", "desc", {"float16", "bfloat16"}),
        ("matmul", "desc", {"float16"}),
        ("legacy_matmul", "pir", {"float16"}),
        ("nearest_interp_v2", "desc", {"float16", "bfloat16"}),
        ("nearest_interp", "desc", set()),
        ("momentum_", "pir", {"float16"}),
        ("shape64", "pir", {"float16", "bfloat16"}),
        ("hard_shrink", "desc", {"float16", "bfloat16"}),
        ("rnn", "desc", set()),
    ],
)
def test_kernels_belong_to_the_native_op_not_to_its_kind(name, format, dtypes):
    assert ops.has_kernel(name, format, "float32")
    assert {d for d in ("float16", "bfloat16") if ops.has_kernel(name, format, d)} == dtypes


def test_only_cudnn_has_a_low_precision_convolution():
    assert ops.needs_cudnn("conv2d", "desc", "float16")
    assert not ops.needs_cudnn("conv2d", "desc", "float32")
    assert not ops.needs_cudnn("depthwise_conv2d", "desc", "float16")


def test_known_names_hold_kinds_and_both_formats_names():
    assert {"add", "add_", "elementwise_add", "yield"} <= ops.known_names()


def test_looking_an_op_up_imports_neither_paddle_nor_numpy():
    script = (
        "import sys; from ampify.core.ops import spec; spec('conv2d');"
        "print(sorted({'numpy', 'paddle'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
