"""Save programs in the running Paddle's format, without the saving machine's paths."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.base.proto import framework_pb2

PIR = paddle.__version__.split(".")[0] != "2"
FORMAT, SUFFIX = ("pir", ".json") if PIR else ("desc", ".pdmodel")

Arrays = dict[str, np.ndarray]


def strip_callstacks(path: Path) -> None:
    """Drop every op's Python stack from a saved program."""
    if PIR:
        document = json.loads(path.read_bytes(), object_hook=_without_callstack)
        path.write_text(json.dumps(document, separators=(",", ":")))
        return
    program = framework_pb2.ProgramDesc.FromString(path.read_bytes())
    for op in (op for block in program.blocks for op in block.ops):
        for attribute in [a for a in op.attrs if a.name == "op_callstack"]:
            op.attrs.remove(attribute)
    path.write_bytes(program.SerializeToString())


def _without_callstack(node: dict[str, Any]) -> dict[str, Any]:
    for key in {"A", "OA"} & node.keys():
        node[key] = [a for a in node[key] if not (isinstance(a, dict) and a["N"] == "op_callstack")]
    return node


def save_programs(folder: Path, **programs: paddle.static.Program) -> None:
    """Write each program as folder/FORMAT/NAME, with the format's suffix."""
    for name, program in programs.items():
        path = folder / FORMAT / f"{name}{SUFFIX}"
        path.parent.mkdir(parents=True, exist_ok=True)
        paddle.save(program, str(path))
        strip_callstacks(path)


def save_arrays(path: Path, arrays: Arrays) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not compressed: zlib can crash a process that has imported Paddle 2.6.
    np.savez(path, **arrays)
