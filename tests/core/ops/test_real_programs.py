"""The tables describe programs that Paddle saved."""

import json
import os
from pathlib import Path

import pytest

from ampify.core import ops
from ampify.core.formats.desc.messages import ProgramDesc

ROOT = Path(__file__).parents[3]
CORPUS = Path(os.environ.get("AMPIFY_CORPUS", ROOT.parent / "shared/corpus"))
OWN = [ROOT / "sample_models", ROOT / "tests/fixtures/training"]
FLOAT16, FLOAT32 = 4, 5


@pytest.fixture(params=["own", "corpus"])
def folders(request):
    if request.param == "corpus" and not CORPUS.is_dir():
        pytest.skip("no corpus: set AMPIFY_CORPUS")
    return OWN if request.param == "own" else [CORPUS]


def files(folders, *patterns):
    found = [path for folder in folders for pattern in patterns for path in folder.rglob(pattern)]
    assert found
    return sorted(found)


def pir_ops(folders):
    """(name, op) for each op of Paddle's own dialect that is not control flow."""
    found = []

    def collect(node):
        if "O" in node and node["#"].startswith("1.") and "regions" not in node:
            found.append((node["#"][2:], node))
        return node

    for path in files(folders, "*.json"):
        json.loads(path.read_text(), object_hook=collect)
    assert found
    return found


def desc_ops(folders):
    for path in files(folders, "*.pdmodel", "__model__", "*_program"):
        for block in ProgramDesc.FromString(path.read_bytes()).blocks:
            yield from block.ops


def test_every_program_desc_op_is_classed_and_its_ports_are_mapped(folders):
    for op in desc_ops(folders):
        signature = ops.desc_signature(op.type)
        assert signature and ops.spec(signature.kind), op.type
        assert {port.parameter for port in op.inputs} <= set(signature.inputs), op.type
        assert {port.parameter for port in op.outputs} <= set(signature.outputs), op.type


def test_no_renamed_attribute_hides_another(folders):
    hidden = set()
    for op in desc_ops(folders):
        renamed, present = ops.desc_signature(op.type).attrs, {attr.name for attr in op.attrs}
        hidden |= {(op.type, name) for name in present if renamed.get(name) in present}
    assert hidden == set()


def test_every_pir_op_is_classed_and_has_its_signatures_ports(folders):
    for name, op in pir_ops(folders):
        signature = ops.pir_signature(name)
        assert signature and ops.spec(signature.kind), name
        assert (len(op["I"]), len(op["O"])) == (len(signature.inputs), len(signature.outputs)), name


def test_attribute_tags_are_those_that_paddle_writes():
    wrong = set()
    for name, op in pir_ops(OWN):
        written = {attr["N"]: attr["AT"] for attr in op["A"]}
        for attr, tag in ops.pir_signature(name).attrs.items():
            outer, _, element = tag.partition(":")
            tags = {item["#"] for item in written[attr]["D"]} if element else set()
            if written[attr]["#"] != outer or tags - {element}:
                wrong.add((name, attr, written[attr]["#"], *tags))
    assert wrong == set()


def test_port_roles_fit_a_program_from_paddles_own_amp():
    path = ROOT / "tests/fixtures/training/already_amp/desc/main.pdmodel"
    (block,) = ProgramDesc.FromString(path.read_bytes()).blocks
    dtypes = {var.name: var.type.lod_tensor.tensor.data_type for var in block.vars}
    seen = set()
    for op in block.ops:
        signature = ops.desc_signature(op.type)
        spec = ops.spec(signature.kind)
        names = {**signature.inputs, **signature.outputs}
        compute = {
            dtypes.get(argument)
            for port in (*op.inputs, *op.outputs)
            if names[port.parameter] not in spec.fp32_ports | spec.free_ports
            for argument in port.arguments
        } & {FLOAT16, FLOAT32}
        assert len(compute) <= 1, op.type
        seen |= compute
    assert seen == {FLOAT16, FLOAT32}
