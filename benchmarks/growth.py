"""How ampify's cost grows with the number of ops, and with the size of the weights.

python benchmarks/growth.py [convert] [verify] [calibrate] [--format desc|pir]
"""

import argparse
import multiprocessing
import tempfile
from pathlib import Path

from measure import AMPIFY, Cost, alternate, compile_ampify, print_table, run

OPS_PER_LAYER = 6
# Paddle saves one with each ProgramDesc op, and they make up most of the file.
CALL_STACK = ('  File "site-packages/paddle/nn/layer/layers.py", line 1429, in __call__',) * 40
WEIGHT_BYTES = 4_340_000_000
PARTS = ("convert", "verify", "calibrate")
FORMATS = {"desc": "ProgramDesc", "pir": "PIR"}


def save_stack(folder: Path, format: str, layers: int, width: int) -> None:
    """Residual layers in which every sixth op stays fp32, so that casts grow with the program."""
    import numpy as np

    from ampify.core.formats.programs import serialise_program
    from ampify.core.formats.tensors import encode_tensor
    from ampify.core.ir.build import Builder
    from ampify.core.ir.model import Program

    program = Program(format)
    builder = Builder(program, scope="")
    if format == "pir":
        x = builder.input("x", "float32", (-1, width))
    else:
        x = builder.call("feed", builder.value("x", "float32", (-1, width)), col=0)
    for _ in range(layers):
        w = builder.input("w", "float32", (width, width), persistable=True)
        b = builder.input("b", "float32", (width,), persistable=True)
        w.cell.is_parameter = b.cell.is_parameter = True
        h = builder.call("matmul", x=x, y=w, transpose_x=False, transpose_y=False)
        h = builder.call("add", x=h, y=b)
        h = builder.call("softmax", x=builder.call("relu", x=h), axis=-1)
        x = builder.call("tanh", x=builder.call("add", x=h, y=x))
    builder.fetch(x)
    if format == "desc":
        for op in program.walk():
            op.attrs["op_callstack"] = CALL_STACK
    folder.mkdir()
    suffix = ".json" if format == "pir" else ".pdmodel"
    (folder / f"inference{suffix}").write_bytes(serialise_program(program))
    random = np.random.default_rng(0)
    shapes = ((width,), (width, width))
    records = {s: encode_tensor(random.standard_normal(s, np.float32) / 50) for s in shapes}
    with (folder / "inference.pdiparams").open("wb") as file:
        for _, value in sorted(program.persistables().items()):
            file.write(records[value.shape])
    np.savez(folder / "inputs.npz", x=random.random((4, width), np.float32))


def stack(folder: Path, format: str, layers: int, width: int) -> Path:
    """Built in a child, since this process's peak memory would count as ampify's."""
    maker = multiprocessing.Process(target=save_stack, args=(folder, format, layers, width))
    maker.start()
    maker.join()
    return folder


def costs_of(part: str, models: list[Path], rounds: int, output: Path) -> list[Cost]:
    """What runs Paddle takes too long to repeat."""
    if part == "convert":
        return alternate([[AMPIFY, "convert", m, "-o", output] for m in models], rounds, output)
    costs = []
    for model in models:
        convert = [AMPIFY, "convert", model, "-o", output, "--force"]
        inputs = ["--inputs", model / "inputs.npz"]
        if part == "verify":
            run(convert)
        command = [AMPIFY, "verify", model, output] if part == "verify" else convert
        costs.append(run(command + inputs))
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} [all]")
    parser.add_argument("--format", choices=FORMATS)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    parts = given.parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"{min(unknown)} is not a part")
    compile_ampify()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        scratch, output = Path(name), Path(name, "output")

        def measure(part: str, cases: dict[str, Path]) -> None:
            costs = costs_of(part, list(cases.values()), given.rounds, output)
            for label, cost in zip(cases, costs, strict=True):
                time = f"{cost.seconds:.2f} s", f"{cost.seconds / costs[0].seconds:.1f}"
                memory = f"{cost.megabytes:.0f} MB", f"{cost.megabytes / costs[0].megabytes:.1f}"
                rows.append([part, label, *time, *memory])

        for format in [given.format] if given.format else FORMATS:
            cases = {
                f"{FORMATS[format]}, {ops:,} ops": stack(
                    scratch / f"{format}{ops}", format, ops // OPS_PER_LAYER, 8
                )
                for ops in (3_000, 30_000)
            }
            for part in parts:
                measure(part, cases)
        if "convert" in parts:
            width = 5209
            layers = WEIGHT_BYTES // (4 * width * width) + 1
            cases = {
                f"{4 * width * width * n / 1e9:.2f} GB of weights": stack(
                    scratch / f"wide{n}", "desc", n, width
                )
                for n in (layers // 10, layers)
            }
            measure("convert", cases)
    ratio = "Times the smaller one"
    print_table(["Command", "Model", "Time", ratio, "Peak memory", ratio], rows)


if __name__ == "__main__":
    main()
