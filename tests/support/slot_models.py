"""A click model with Paddle's automatic names for its tables, in several versions."""

import numpy as np

from ampify import core

from .built_programs import save_training
from .splitting import train_here

SLOTS = ("city", "user", "item")


def slot_model(folder, slots, height=50, width=4, hidden=8, wide=False, **conversion):
    """The slots' rows and a dense feed, joined for two layers. `wide` adds a weight for each id."""

    def build(paddle):
        nn, data = paddle.nn, paddle.static.data
        ids = [data(slot, [-1, 1], "int64") for slot in slots]
        rows = [nn.Embedding(height, width, sparse=True)(each).reshape([-1, width]) for each in ids]
        joined = paddle.concat([*rows, data("dense", [-1, 2], "float32")], axis=1)
        logit = nn.Linear(hidden, 1, "out.w", "out.b")(
            nn.functional.relu(nn.Linear(joined.shape[1], hidden, "fc.w", "fc.b")(joined))
        )
        for each in ids if wide else ():
            logit += nn.Embedding(height, 1, sparse=True)(each).reshape([-1, 1])
        loss = nn.functional.log_loss(nn.functional.sigmoid(logit), data("click", [-1, 1]))
        paddle.optimizer.Adagrad(0.1).minimize(loss.mean())

    source = save_training(build, folder.with_name(f"{folder.name}_source"))
    core.convert(
        source / "main.json", folder, startup=source / "startup.json", level="O0", **conversion
    )
    return folder


def slot_data(path):
    random = np.random.default_rng(0)
    ids = {slot: random.integers(0, 50, (256, 1)) for slot in SLOTS}
    dense, click = random.normal(size=(256, 2)), ids["user"] % 2
    np.savez(path, **ids, dense=np.float32(dense), click=np.float32(click))
    return str(path)


def trained(folder, data, **options):
    """The held-out loss, the result and the saved parameters."""
    result, saved = train_here(folder, data=data, eval_data=data, **{"steps": 8} | options)
    return result.eval["loss"], result, saved
