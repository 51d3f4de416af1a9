"""Runs written training programs as a user would: in Paddle alone, with its own executor.

    python stock_paddle.py OUT.npz PROGRAM... [--load PREFIX] [--data NPZ --steps N]

Runs each startup program in turn, then the main program, which comes last.
"""

import argparse
import os

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("programs", nargs="+")
parser.add_argument("--load")
parser.add_argument("--data")
parser.add_argument("--steps", type=int, default=0)
parser.add_argument("--names", default="")
arguments = parser.parse_args()
os.environ.update(FLAGS_enable_pir_api=str(int(arguments.programs[0].endswith(".json"))))
for flag in ("FLAGS_new_executor_serial_run", "FLAGS_enable_pir_in_executor_trace_run"):
    os.environ.pop(flag, None)

import paddle  # noqa: E402 - it reads the flags as it loads

paddle.enable_static()
executor = paddle.static.Executor(paddle.CPUPlace())
*startups, main = map(paddle.load, arguments.programs)
for startup in startups:
    executor.run(startup)
if arguments.load:
    paddle.static.load(main, arguments.load, executor)
for step in range(arguments.steps):
    data = np.load(arguments.data)
    executor.run(main, {name: data[name][64 * step : 64 * (step + 1)] for name in data})
scope = paddle.static.global_scope()
names = arguments.names.split(",")
np.savez(arguments.out, **{name: np.array(scope.find_var(name).get_tensor()) for name in names})
