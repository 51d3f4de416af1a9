"""Reading and writing a program in whichever format its bytes are in."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from ..files.inputs import read_bounded
from ..ir.model import Op, Program
from . import limits

_RESAVE = "Give the program file that Paddle saved (.pdmodel, __model__ or .json), or its folder."
_RECOPY = "If it is a Paddle program, it is cut short or damaged; copy or download it again."
_FOREIGN = (
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the real file with `git lfs pull`."),
    (rb"PK\x03\x04|\x1f\x8b|.{257}ustar", "an archive", "Unpack it, and give the model's folder."),
    (rb"\x80[\x02-\x05]", "a pickle, such as a .pdparams checkpoint", _RESAVE),
    (rb"\x08[\x01-\x0f][\x12\x1a\x22\x28\x3a]", "an ONNX model", _RESAVE),
    (rb"\s*<", "an HTML or XML page", "Download the model again."),
    (rb"\x00{12}", "a weight file", _RESAVE),
)


# Its first block, with that block's length, number and parent.
_DESC_START = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\x08\x00\x10")
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*\{")


def looks_like_program(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError:
        return False
    return bool(_DESC_START.match(start) or (_JSON_START.match(start) and b'"base_code"' in start))


def parse_program(data: bytes) -> Program:
    if _JSON_START.match(data) and not _DESC_START.match(data):
        from .pir.read import read_pir

        program = read_pir(data)
    else:
        from .desc.read import read_desc

        program = read_desc(data)
    for op in program.walk():
        names = op.attrs.get("op_role_var")
        if names and not (isinstance(names, tuple) and all(isinstance(n, str) for n in names)):
            raise limits.MalformedError("an op's op_role_var is not a list of names")
    return program


def serialise_program(program: Program) -> bytes:
    return b"".join(program_pieces(program))


def program_pieces(program: Program) -> Sequence[bytes | memoryview]:
    """Its bytes, most of which are still those of the file that was read, and not a copy."""
    if program.format == "pir":
        from .pir.write import write_pir

        return [write_pir(program)]
    from .desc.write import write_desc

    return write_desc(program)


def read_program(path: Path) -> Program:
    data = read_bounded(path, limits.PROGRAM_BYTES)
    if not data:
        raise InputError(f"{path} is empty.", "Copy or download it again.")
    for pattern, what, remedy in _FOREIGN:
        if not _DESC_START.match(data) and re.match(pattern, data, re.DOTALL):
            raise InputError(f"{path} is {what}, not a Paddle program.", remedy)
    try:
        return parse_program(data)
    except limits.MalformedError as error:
        raise InputError(f"{path} is not a valid Paddle program: {error}.", _RECOPY) from error
    except MemoryError:
        raise InputError(f"{path} does not fit into memory once parsed.", _RECOPY) from None
    except InputError as error:
        raise InputError(f"{path} is too large: {error.cause}", error.remedy) from error


def source_line(op: Op) -> str | None:
    """The line of the user's code that made the op, where the program recorded its stack."""
    from .desc.messages import OpDesc

    saved = OpDesc.FromString(getattr(op.source, "data", b"")).attrs
    stack = op.attrs.get("op_callstack") or next(
        (a.strings for a in saved if a.name == "op_callstack"), ()
    )
    frames = re.findall(
        r'File "(.*)", line (\d+), in .*\n? *(?!File ")(.*)', "\n".join(map(str, stack))
    )
    for file, line, code in reversed(frames):
        if not re.search(r"[/\\]paddle[/\\]|<decorator|decorator\.py|contextlib", file):
            return f"{file}:{line}: {code.strip()}".removesuffix(": ")
    return None
