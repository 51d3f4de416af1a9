"""Run by paddlepaddle 3.3.1: write its PIR ops and their ProgramDesc names to a JSON file."""

import ctypes
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import paddle

WHEEL = Path(paddle.__file__).parent
HEADERS = WHEEL / "include/paddle/fluid/pir/dialect/operator/ir"
LIBRARY = WHEEL / "base/libpaddle.so"
OP_CLASS = re.compile(r"^class\s+(?:\w+_API\s+)?(\w+)\s*:(.*?)^};", re.M | re.S)


def compile_probe(folder: Path) -> ctypes.CDLL:
    target = folder / "probe.so"
    # The headers log through glog, which the wheel leaves out.
    (folder / "glog").mkdir()
    (folder / "glog/logging.h").write_text("#include <iostream>\n#define VLOG(n) std::clog\n")
    includes = [f"-I{WHEEL / 'include'}", f"-I{folder}"]
    source = Path(__file__).with_name("probe.cc")
    flags = ["-std=c++17", "-shared", "-fPIC", "-w"]
    subprocess.run(["g++", *flags, *includes, source, LIBRARY, "-o", target], check=True)
    probe = ctypes.CDLL(str(target))
    probe.describe_op.restype = probe.legacy_names.restype = ctypes.c_char_p
    return probe


def rows(answer: bytes) -> list[list[str]]:
    return [line.split("\t") for line in answer.decode().splitlines()]


def default_arguments(body: str) -> dict[str, str]:
    """The C++ text of each default argument of the op's Build functions."""
    builds = "".join(re.findall(r"static void Build\((.*?)\);", body, re.S)[:1])
    return dict(re.findall(r'(\w+)\s*=\s*(\{[^}]*\}|"[^"]*"|[^,]+)', builds))


def pir_ops(probe: ctypes.CDLL) -> dict[str, object]:
    library = ctypes.CDLL(str(LIBRARY))
    ops: dict[str, object] = {}
    for header in ("pd_op.h", "manual_op.h"):
        for cls, body in OP_CLASS.findall((HEADERS / header).read_text()):
            name = re.search(r'return "pd_op\.(\w+)"', body)
            symbol = f"_ZN6paddle7dialect{len(cls)}{cls}9GetOpInfoB5cxx11Ev"
            if name and hasattr(library, symbol):
                facts = rows(probe.describe_op(getattr(library, symbol)))
                ops[name[1]] = {"facts": facts, "defaults": default_arguments(body)}
    return ops


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        loaded = compile_probe(Path(scratch))
        found = {"ops": pir_ops(loaded), "legacy": sorted(rows(loaded.legacy_names()))}
    Path(sys.argv[1]).write_text(json.dumps(found))
