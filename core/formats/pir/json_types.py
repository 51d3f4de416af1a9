"""PIR's JSON spelling of types and attributes."""

import math
from typing import Any

from ...ir.model import Cell, Form, Value
from ..limits import RANK, MalformedError

Json = dict[str, Any]

DTYPES = {
    "0.t_bool": "bool",
    "0.t_i8": "int8",
    "0.t_ui8": "uint8",
    "0.t_i16": "int16",
    "0.t_i32": "int32",
    "0.t_i64": "int64",
    "0.t_f16": "float16",
    "0.t_bf16": "bfloat16",
    "0.t_f32": "float32",
    "0.t_f64": "float64",
    "0.t_c64": "complex64",
    "0.t_c128": "complex128",
    "0.t_f8e4m3fn": "float8_e4m3fn",
    "0.t_f8e5m2": "float8_e5m2",
}
DTYPE_TAGS = {name: tag for tag, name in DTYPES.items()}
FORMS: dict[str, Form] = {
    "0.t_dtensor": "dense",
    "1.t_selected_rows": "rows",
    "1.t_dtensor_array": "array",
}
FORM_TAGS = {form: tag for tag, form in FORMS.items()}
VECTOR = "0.t_vec"
NULL: Json = {"#": "NULL"}
UNSET_DTYPE = "Undefined(ALL_DTYPE)"
ANY_PLACE, CPU_PLACE = (0, 0, ""), (1, 0, "")

_NUMBER_TYPES = {"0.a_f32": float, "0.a_f64": float, "0.a_i32": int, "0.a_i64": int}
# JSON has no such numbers, so Paddle writes them under the key "VD".
_NOT_FINITE = {"NaN": math.nan, "INF": math.inf, "-INF": -math.inf}


def typed_value(cell: Cell, type_json: Json) -> Value:
    tag = type_json["#"]
    if tag not in FORMS:
        return Value(cell, None, form="none" if tag == NULL["#"] else "other")
    element, dims = type_json["D"][:2]
    if len(dims) > RANK or not all(type(dim) is int for dim in dims):
        raise MalformedError(f"{cell.name!r} has no valid shape")
    return Value(cell, DTYPES.get(element["#"]), tuple(dims), FORMS[tag])


def type_of(value: Value, original: Json | None = None) -> Json:
    """The value's type, keeping the layout and LoD of the type that it was read with."""
    if value.form not in FORM_TAGS or value.dtype is None:
        return original or NULL
    tag = FORM_TAGS[value.form]
    rest = ["NCHW"] if value.form == "array" else ["NCHW", [], 0]
    if original and original["#"] == tag:
        rest = original["D"][2:]
    return {"#": tag, "D": [{"#": DTYPE_TAGS[value.dtype]}, list(value.shape or ()), *rest]}


def decode_attr(attr: Json) -> Any:
    tag, data = attr["#"], attr.get("D")
    if "VD" in attr:
        return _NOT_FINITE.get(attr["VD"])
    if tag == "0.a_array":
        return tuple(decode_attr(item) for item in attr["D"])
    if tag == "1.a_dtype":
        return None if data == UNSET_DTYPE else str(data)
    if tag == "1.a_scalar" and isinstance(data, list):
        return data[1]
    return tuple(data) if isinstance(data, list) else data


def encode_attr(tag: str, value: Any) -> Json:
    """`tag` is the attribute's type; an array's is followed by a colon and its items' type."""
    tag, _, item_tag = tag.partition(":")
    if tag == "0.a_array":
        return {"#": tag, "D": [encode_attr(item_tag or tag_of(item), item) for item in value]}
    if tag == "1.a_dtype":
        return {"#": tag, "D": UNSET_DTYPE if value in (None, "", "undefined") else value}
    if tag == "1.a_scalar":
        return encode_attr("0.a_f64" if isinstance(value, float) else tag_of(value), value)
    if isinstance(value, float) and not math.isfinite(value):
        return {"#": tag, "VD": "NaN" if math.isnan(value) else "INF" if value > 0 else "-INF"}
    if tag in _NUMBER_TYPES:
        value = _NUMBER_TYPES[tag](value)
    return {"#": tag, "D": list(value) if isinstance(value, tuple) else value}


def tag_of(value: Any) -> str:
    tags = {bool: "0.a_bool", int: "0.a_i32", float: "0.a_f32", tuple: "0.a_array"}
    return tags.get(type(value), "0.a_str")


def tag_in_file(attr: Json) -> str:
    items = attr["D"] if attr["#"] == "0.a_array" else None
    return f"0.a_array:{items[0]['#']}" if items else str(attr["#"])


def named(name: str, tag: str, value: Any) -> Json:
    return {"AT": encode_attr(tag, value), "N": name}


def result_flags(op: Json, name: str) -> tuple[Any, ...]:
    """A result attribute such as `persistable`: one flag for each result, or none."""
    for attr in op.get("OA", ()):
        if attr["N"] == name:
            return tuple(decode_attr(attr["AT"]))
    return ()
