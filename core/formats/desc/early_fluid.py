"""The variable record of Fluid before March 2018, brought to the layout that Paddle reads today.

Its type was a number where today's is a message, and its tensor stood beside that number.
"""

from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet

from ..limits import MalformedError
from .messages import ARRAY, DENSE, FORMS, ROWS

_TYPE_FIELD, _KINDS = 2, range(1, 10)


def upgrade_variable(var: Any) -> None:
    """Rewrites a VarDesc that has no type message. Protobuf keeps its old fields as unknown."""
    old = {field.field_number: field.data for field in UnknownFieldSet(var)}  # type: ignore[attr-defined]
    kind = old.pop(_TYPE_FIELD, None)
    if not isinstance(kind, int) or kind not in _KINDS:
        raise MalformedError(f"the variable {var.name!r} has no type")
    # Until February, `persistable` had the number that `is_parameter` has now.
    var.persistable = var.persistable or var.is_parameter
    var.ClearField("is_parameter")
    var.DiscardUnknownFields()
    # The kinds kept their order when the dtypes were put before them.
    var.type.type = kind - _KINDS.start + DENSE
    if var.type.type in FORMS:
        # The tensor's field number changed too, but a variable has only one.
        tensors = [data for data in old.values() if isinstance(data, bytes)]
        fields = {DENSE: "lod_tensor", ROWS: "selected_rows", ARRAY: "tensor_array"}
        getattr(var.type, fields[var.type.type]).MergeFromString(b"".join(tensors))
