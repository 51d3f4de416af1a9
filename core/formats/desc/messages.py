"""The part of ProgramDesc's protobuf schema that ampify reads. Other fields pass through.

It lives in a private descriptor pool, so that it can share a process with Paddle's own.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from ...ir.model import Form

# Enums are declared as int32, which is the same on the wire and keeps values that are new to us.
_MESSAGES = {
    "Scalar": "1 int32 type, 2 bool b, 3 int64 i, 4 double r",
    "Attr": """1 string name, 2 int32 type, 3 int32 i, 4 float f, 5 string s, 6 int32* ints,
        7 float* floats, 8 string* strings, 10 bool b, 11 bool* bools, 12 int32 block_idx,
        13 int64 l, 14 int32* blocks_idx, 15 int64* longs, 16 double* float64s,
        17 string var_name, 18 string* vars_name, 19 double float64, 20 Scalar scalar,
        21 Scalar* scalars""",
    "Port": "1 string parameter, 2 string* arguments",
    "OpDesc": "1 Port* inputs, 2 Port* outputs, 3 string type, 4 Attr* attrs, 5 bool is_target",
    "TensorDesc": "1 int32 data_type, 2 int64* dims",
    "LoDTensorDesc": "1 TensorDesc tensor, 2 int32 lod_level",
    "VarType": """1 int32 type, 2 TensorDesc selected_rows, 3 LoDTensorDesc lod_tensor,
        4 LoDTensorDesc tensor_array""",
    "VarDesc": """1 string name, 2 VarType type, 3 bool persistable, 4 bool need_check_feed,
        5 bool is_parameter, 6 bool stop_gradient""",
    "BlockDesc": """1 int32 idx, 2 int32 parent_idx, 3 VarDesc* vars, 4 OpDesc* ops,
        5 int32 forward_block_idx""",
    "Version": "1 int64 version",
    # Paddle 1.x wrote fields 2 and 3. Undeclared, they would be saved after field 4.
    "ProgramDesc": "1 BlockDesc* blocks, 2 bytes retired_2, 3 bytes retired_3, 4 Version version",
}


def _message_classes() -> dict[str, Any]:
    field_type: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="ampify.proto", package="ampify")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, kind, field_name in map(str.split, fields.split(",")):
            field = message.field.add(name=field_name, number=int(number))
            field.label = field_type.LABEL_REPEATED if "*" in kind else field_type.LABEL_OPTIONAL
            kind = kind.rstrip("*")
            if kind in _MESSAGES:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".ampify.{kind}"
            else:
                field.type = getattr(field_type, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"ampify.{name}"))
        for name in ("ProgramDesc", "OpDesc", "VarType", "TensorDesc")
    }


_CLASSES = _message_classes()
ProgramDesc: Any = _CLASSES["ProgramDesc"]
OpDesc: Any = _CLASSES["OpDesc"]
VarType: Any = _CLASSES["VarType"]
TensorDesc: Any = _CLASSES["TensorDesc"]

DTYPES = {
    0: "bool",
    1: "int16",
    2: "int32",
    3: "int64",
    4: "float16",
    5: "float32",
    6: "float64",
    20: "uint8",
    21: "int8",
    22: "bfloat16",
    23: "complex64",
    24: "complex128",
    32: "float8_e4m3fn",
    33: "float8_e5m2",
}
DTYPE_CODES = {name: code for code, name in DTYPES.items()}

DENSE, ROWS, FEED_LIST, FETCH_LIST, STEP_SCOPES, ARRAY, RAW, VOCAB = 7, 8, 9, 10, 11, 13, 17, 27
FORMS: dict[int, Form] = {DENSE: "dense", ROWS: "rows", ARRAY: "array"}
FORM_CODES = {form: code for code, form in FORMS.items()}

EMPTY_NAME = "@EMPTY@"


def tensor_of(var_type: Any) -> Any:
    """The TensorDesc inside a VarType of one of `FORMS`."""
    if var_type.type == ROWS:
        return var_type.selected_rows
    return (var_type.tensor_array if var_type.type == ARRAY else var_type.lod_tensor).tensor
