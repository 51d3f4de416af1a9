"""An application for test_record.py. Each run's `x` starts with a number of its own."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle.inference import Config, PredictorPool, create_predictor


def feeds(first):
    x = np.arange(first, first + 12, dtype="float32").reshape(3, 4)
    return {"x": x, "file": -x}


def config_of(name):
    config = Config(
        f"models/{name}/det/inference.pdmodel", f"models/{name}/det/inference.pdiparams"
    )
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    return config


def by_handles(predictor, first):
    for name, array in feeds(first).items():
        predictor.get_input_handle(name).copy_from_cpu(array)
    predictor.get_input_handle("x").set_lod([[0, 1, 3]])
    predictor.run()


if "child" in sys.argv:
    pool = PredictorPool(config_of("b"), 1)
    for _ in range(8):
        by_handles(pool.retrieve(0), 5)
    sys.exit()

predictor = create_predictor(config_of("a"))
by_handles(predictor, 1)
predictor.run([paddle.to_tensor(array) for array in feeds(2).values()])
by_handles(predictor.clone(), 3)
by_handles(create_predictor(config_of("a")), 4)
subprocess.run([sys.executable, Path(__file__), "child"], check=True)

paddle.enable_static()
executor = paddle.static.Executor()
program, _, outputs = paddle.static.load_inference_model("models/c/det/inference", executor)
sequences = paddle.base.create_lod_tensor(feeds(6)["x"], [[2, 1]], paddle.CPUPlace())
given = feeds(6) | {"x": sequences, "unused": np.ones(1)}
executor.run(program, given, outputs, return_numpy=False)
executor.run(program=program, feed=feeds(7), fetch_list=outputs, return_numpy=False)
with contextlib.suppress(Exception):
    executor.run(program, {"x": np.ones((3, 5), "float32"), "file": feeds(0)["x"]}, outputs)

paddle.disable_static()
paddle.jit.load("models/c/det/inference")(*map(paddle.to_tensor, feeds(8).values()))

paddle.enable_static()
with paddle.static.program_guard(paddle.static.Program()):
    doubled = paddle.static.data("x", [-1, 4]) * 2
    executor.run(feed={"x": feeds(9)["x"]}, fetch_list=[doubled])

print("the application's own output")
sys.exit(7)
