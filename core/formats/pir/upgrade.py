"""Mends the gradient ops of a program that Paddle 3.0 to 3.2 saved, so that 3.3 can run it.

On loading such a program, Paddle brings each forward op up to date and forgets its gradient op.
This is done only for ampify's own runs: a written program stays one that its own release can run.
"""

import json
import re
from collections.abc import Iterator

from ... import ops as op_tables
from .json_types import Json, decode_attr, named, tag_in_file

_IS_OLD = re.compile(rb'"version": ?[0-3]\b')
_HEADER_BYTES = 256


def with_current_gradients(data: bytes) -> bytes:
    if not (_IS_OLD.search(data[:_HEADER_BYTES]) and b"_grad" in data):
        return data
    document = json.loads(data)
    ops = list(_ops(document["program"]))
    producers = {result["%"]: op for op in ops if op["#"] != "p" for result in op["O"]}
    for op in ops:
        dialect, _, name = op["#"].partition(".")
        signature = op_tables.pir_signature(name) if dialect == "1" else None
        if signature and signature.kind.endswith("_grad"):
            _update_attributes(op, signature)
            if len(op["I"]) < len(signature.inputs):
                _add_operand(op, producers)
    return json.dumps(document).encode()


def _ops(owner: Json) -> Iterator[Json]:
    for region in owner.get("regions", ()):
        for block in region["blocks"]:
            for op in block["ops"]:
                yield op
                yield from _ops(op)


def _update_attributes(op: Json, signature: op_tables.PirSignature) -> None:
    """Later releases widened some attributes to 64 bits, and added others."""
    saved = {attr["N"]: attr for attr in op["A"]}
    for name, tag in signature.attrs.items():
        if name not in saved:
            if name in signature.defaults:
                saved[name] = named(name, tag, signature.defaults[name])
        elif tag_in_file(saved[name]["AT"]).replace("32", "64") == tag:
            saved[name] = named(name, tag, decode_attr(saved[name]["AT"]))
    op["A"] = list(saved.values())


def _add_operand(op: Json, producers: dict[int, Json]) -> None:
    operands = op["I"]
    if op["#"] == "1.instance_norm_grad":
        # The kernel takes only a shape from the bias, and the scale has the same.
        operands.insert(2, operands[1])
    elif op["#"] == "1.nanmedian_grad":
        forward = producers[operands[1]["%"]]
        if forward["#"] == "1.nanmedian":
            operands.insert(1, {"%": forward["O"][0]["%"]})
