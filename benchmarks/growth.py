"""How `ampify convert` grows with the number of ops, and with the size of the weights."""

import argparse
import multiprocessing
import tempfile
from pathlib import Path

from measure import AMPIFY, alternate, compile_ampify, print_table

OPS_PER_LAYER = 6
# Paddle saves one with each ProgramDesc op, and they make up most of the file.
CALL_STACK = ('  File "site-packages/paddle/nn/layer/layers.py", line 1429, in __call__',) * 40
WEIGHT_BYTES = 4_340_000_000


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
        h = builder.call("add", x=builder.call("matmul", x=x, y=w), y=b)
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


def stack(folder: Path, format: str, layers: int, width: int) -> Path:
    """Built in a child, since this process's peak memory would count as ampify's."""
    maker = multiprocessing.Process(target=save_stack, args=(folder, format, layers, width))
    maker.start()
    maker.join()
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    compile_ampify()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        scratch, output = Path(name), Path(name, "output")

        def measure(cases: dict[str, Path]) -> None:
            commands = [[AMPIFY, "convert", model, "-o", output] for model in cases.values()]
            costs = alternate(commands, rounds, output)
            for label, cost in zip(cases, costs, strict=True):
                ratio = cost.seconds / costs[0].seconds
                rows.append(
                    [label, f"{cost.seconds:.2f} s", f"{ratio:.1f}", f"{cost.megabytes:.0f} MB"]
                )

        for format, title in (("desc", "ProgramDesc"), ("pir", "PIR")):
            measure(
                {
                    f"{title}, {ops:,} ops": stack(
                        scratch / f"{format}{ops}", format, ops // OPS_PER_LAYER, 8
                    )
                    for ops in (3_000, 30_000)
                }
            )
        width = 5209
        layers = WEIGHT_BYTES // (4 * width * width) + 1
        measure(
            {
                f"{4 * width * width * n / 1e9:.2f} GB of weights": stack(
                    scratch / f"wide{n}", "desc", n, width
                )
                for n in (layers // 10, layers)
            }
        )
    print_table(["Model", "Time", "Times the smaller one", "Peak memory"], rows)


if __name__ == "__main__":
    main()
