import json

import numpy as np
import pytest

from ampify import core

from support.built_programs import save_training
from support.hash_tables import saved
from support.splitting import equal, train_here

LAYERS = {
    "pool2d": lambda paddle, x: paddle.nn.functional.avg_pool2d(x, 2),
    "leaky_relu": lambda paddle, x: paddle.nn.functional.leaky_relu(x, 0.25),
    "repeat_interleave": lambda paddle, x: paddle.repeat_interleave(x, 2, 1),
    "instance_norm": lambda paddle, x: paddle.nn.InstanceNorm2D(2)(x),
    "nanmedian": lambda paddle, x: paddle.nanmedian(x, axis=3),
}
# The operands that came after 3.0.
LATER_OPERANDS = {"1.instance_norm_grad": 2, "1.nanmedian_grad": 1}


def as_saved_by_3_0(path, layer):
    document = json.loads(path.read_text())
    document["base_code"]["version"] = 1
    for op in document["program"]["regions"][0]["blocks"][0]["ops"]:
        if op["#"].startswith(f"1.{layer}"):
            narrow = json.dumps(op["A"]).replace("a_i64", "a_i32").replace("a_f64", "a_f32")
            op["A"] = [attr for attr in json.loads(narrow) if attr["N"] != "output_size"]
        if op["#"] in LATER_OPERANDS:
            del op["I"][LATER_OPERANDS[op["#"]]]
    path.write_text(json.dumps(document))


@pytest.mark.parametrize("layer", LAYERS)
def test_a_program_of_paddle_3_0_trains_as_todays_does(layer, tmp_path):
    def build(paddle):
        hidden = paddle.nn.Conv2D(1, 2, 1)(paddle.static.data("x", [-1, 1, 4, 4]))
        paddle.optimizer.SGD(0.1).minimize(LAYERS[layer](paddle, hidden).exp().mean())

    model = save_training(build, tmp_path / "model")
    data = saved(tmp_path / "d.npz", x=np.random.default_rng(0).random((8, 1, 4, 4), "float32"))
    core.convert(model, tmp_path / "new", level="O0")
    as_saved_by_3_0(model / "main.json", layer)
    core.convert(model, tmp_path / "old", level="O0")
    new, old = (train_here(tmp_path / n, data=data, batch_size=4, steps=2) for n in ("new", "old"))
    assert equal(old[1], new[1])
