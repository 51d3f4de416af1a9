"""Regenerate core/ops/{pir,desc,kinds}.json from Paddle's wheels. See docs/ops.md."""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import tomllib
from desc_table import desc_table, tensor_forms
from kernels import Kernels
from pir_table import pir_table

HERE = Path(__file__).parent
Table = dict[str, dict[str, Any]]


def probe(python: str, script: str) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.json")
        environment = {**os.environ, "FLAGS_enable_pir_api": "0"}
        subprocess.run([python, HERE / script, answer], check=True, env=environment)
        return json.loads(answer.read_text())


def kinds_table(pir: Table, desc: Table, legacy: list[list[str]], fixes: Any) -> Table:
    """For each kind: the names to write, and the ports that carry attributes or only a shape."""
    kinds: Table = {op["kind"]: {"free": set()} for op in [*pir.values(), *desc.values()]}
    for name, op in sorted(pir.items(), key=lambda item: -len(item[0])):
        entry = kinds[op["kind"]]
        entry["pir"] = name
        ports = [port.split() for port in op["inputs"] + op["outputs"]]
        entry["free"] |= {p[0] for p in ports if {"scalar", "intarray", "xshape"} & set(p)}
    # The modern type has the longest name: reshape2, lookup_table_v2, crop_tensor.
    for op_type, op in sorted(desc.items(), key=lambda item: len(item[0])):
        entry = kinds[op["kind"]]
        entry["desc"] = fixes["desc_types"].get(op["kind"], op_type)
        free = {"XShape", *tensor_forms(op_type.removesuffix("_grad"), legacy)}
        ports = {**op["inputs"], **op["outputs"]}
        # Paddle's list of tensor forms has gaps; their spelling gives the others away.
        entry["free"] |= {
            name
            for port, name in ports.items()
            if port in free or (name.endswith(("_tensor", "_tensor_list")) and "Tensor" in port)
        }
    return {kind: {**entry, "free": sorted(entry["free"])} for kind, entry in kinds.items()}


def write(path: Path, table: Table) -> None:
    """One op a line, so that diffs are readable and a lookup parses one line."""
    lines = [
        f'"{name}":' + json.dumps({k: v for k, v in fields.items() if v}, separators=(",", ":"))
        for name, fields in sorted(table.items())
    ]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def generate(pir_facts: Any, new_desc: Any, gpu_desc: Any, folder: Path) -> None:
    fixes = tomllib.loads((HERE / "fixes.toml").read_text())
    legacy = pir_facts["legacy"]
    kernels = Kernels(gpu_desc, new_desc, legacy, fixes)
    pir = pir_table(pir_facts["ops"], kernels, fixes)
    desc = desc_table([gpu_desc["ops"], new_desc["ops"]], legacy, kernels, fixes)
    write(folder / "pir.json", pir)
    write(folder / "desc.json", desc)
    write(folder / "kinds.json", kinds_table(pir, desc, legacy, fixes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pir_python", help="a Python with paddlepaddle 3.3.1")
    parser.add_argument("gpu_python", help="a Python with paddlepaddle-gpu 2.6.2")
    parser.add_argument("-o", "--output", type=Path, default=HERE.parents[1] / "core/ops")
    args = parser.parse_args()
    generate(
        probe(args.pir_python, "probe_pir.py"),
        probe(args.pir_python, "probe_desc.py"),
        probe(args.gpu_python, "probe_desc.py"),
        args.output,
    )


if __name__ == "__main__":
    main()
