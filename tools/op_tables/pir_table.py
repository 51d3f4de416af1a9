"""Turn the facts that probe_pir.py found into the rows of pir.json."""

import json
import re
from typing import Any

from kernels import Kernels

# Sparse COO and CSR ops, other vendors' ops and higher-order gradients.
LEFT_OUT = re.compile(r"_sp_?$|^sparse_(?!momentum|attention)|xpu|(double|triple|grad)_grad")
SELECTED_ROWS = re.compile(r"_sr$|_(dense|sparse)_param_sparse_grad$")
TAGS = {
    "BoolAttribute": "0.a_bool",
    "DataTypeAttribute": "1.a_dtype",
    "DoubleAttribute": "0.a_f64",
    "FloatAttribute": "0.a_f32",
    "Int32Attribute": "0.a_i32",
    "Int64Attribute": "0.a_i64",
    "IntArrayAttribute": "1.a_intarray",
    "PlaceAttribute": "1.a_place",
    "StrAttribute": "0.a_str",
}
# A Scalar is saved as the plain attribute of the type that it holds.
SCALAR_TAGS = {"float": "0.a_f32", "int64_t": "0.a_i64"}
PORT_MARKS = {"VectorType": "variadic", "ScalarAttribute": "scalar", "IntArrayAttr": "intarray"}


def kind_of(name: str, renamed: dict[str, str]) -> str:
    name = SELECTED_ROWS.sub("", name.removesuffix("_").replace("__grad", "_grad"))
    forward = name.removesuffix("_grad")
    return renamed.get(name, renamed.get(forward, forward) + name[len(forward) :])


def tag(cpp_type: str, data_type: str) -> str:
    *outer, element = re.findall(r"\w+Attribute", cpp_type)
    scalar = SCALAR_TAGS.get(data_type, "0.a_f64")
    return "0.a_array:" * len(outer) + (scalar if element == "ScalarAttribute" else TAGS[element])


def default_value(text: str, attr_tag: str) -> object:
    """A C++ literal's value, or None for any other expression."""
    if text.startswith("phi::DataType::"):
        return text.rpartition(":")[2].lower()
    if attr_tag == "1.a_place":
        return None
    if not text.startswith('"'):
        text = re.sub(r"(?<=[\d.])[fL]\b", "", text).replace("{", "[").replace("}", "]")
        text = re.sub(r"\.(?!\d)", ".0", re.sub(r"(?<!\d)\.", "0.", text))
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return float(value) if attr_tag in ("0.a_f32", "0.a_f64") else value


def pir_row(name: str, op: Any, kernels: Kernels, fixes: dict[str, Any]) -> dict[str, Any]:
    kind = kind_of(name, fixes["kinds"])
    renamed = fixes["pir_ports"].get(kind, {})

    def canonical(port_name: str) -> str:
        return str(renamed.get(port_name, port_name.lower()))

    def facts(label: str) -> list[list[str]]:
        return [fields[1:] for fields in op["facts"] if fields[0] == label]

    def port(port_name: str, cpp_type: str, optional: str) -> str:
        marks = [mark for text, mark in PORT_MARKS.items() if text in cpp_type]
        return " ".join([canonical(port_name), *marks, *["optional"] * int(optional)])

    attrs = {attr: tag(cpp_type, data_type) for attr, cpp_type, data_type in facts("attr")}
    defaults = {a: default_value(text, attrs.get(a, "")) for a, text in op["defaults"].items()}
    return {
        "kind": kind,
        "inputs": [port(*fields) for fields in facts("input")],
        "outputs": [port(*fields) for fields in facts("output")],
        "attrs": attrs,
        "defaults": {attr: value for attr, value in defaults.items() if value is not None},
        "inplace": {canonical(o): canonical(i) for o, i in facts("inplace")},
        **kernels.of_pir(name, facts("kernel")[0][0]),
    }


def pir_table(ops: Any, kernels: Kernels, fixes: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        name: pir_row(name, op, kernels, fixes)
        for name, op in sorted(ops.items())
        if not LEFT_OUT.search(name)
    }
