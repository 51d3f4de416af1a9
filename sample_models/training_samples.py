"""Untrained main and startup programs, with their data and starting parameters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import networks
import paddle
import paddle.nn.functional as F
import synthetic
from paddle.static import Program
from saving import Arrays, save_arrays, save_programs


@contextmanager
def new_programs(startup: Program | None = None) -> Iterator[tuple[Program, Program]]:
    paddle.enable_static()
    paddle.seed(0)
    main, startup = Program(), Program() if startup is None else startup
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        yield main, startup


def declare_feeds(data: Arrays) -> dict[str, paddle.Tensor]:
    return {
        name: paddle.static.data(name, [-1, *array.shape[1:]], array.dtype.name)
        for name, array in data.items()
    }


def click_loss(model: networks.ClickModel) -> paddle.Tensor:
    ids, dense, label = declare_feeds(synthetic.clicks(1)).values()
    return F.binary_cross_entropy_with_logits(model(ids, dense), label, reduction="none").mean()


def class_loss(model: paddle.nn.Layer, data: Arrays) -> paddle.Tensor:
    *inputs, label = declare_feeds(data).values()
    return F.cross_entropy(model(*inputs), label, reduction="none").mean()


def starting_parameters(*mains: Program) -> Arrays:
    parameters = [p for main in mains for p in main.global_block().all_parameters()]
    return synthetic.starting_parameters({p.name: p.shape for p in parameters})


def save_sample(folder: Path, build: Callable[[], object], data: Arrays | None = None) -> None:
    """Save the programs that `build` fills; with `data`, also data.npz and init.npz."""
    with new_programs() as (main, startup):
        build()
    save_programs(folder, main=main, startup=startup)
    if data is not None:
        save_arrays(folder / "data.npz", data)
        save_arrays(folder / "init.npz", starting_parameters(main))


def ctr(folder: Path) -> None:
    def build() -> None:
        paddle.optimizer.SGD(0.1).minimize(click_loss(networks.ClickModel()))

    save_sample(folder, build, synthetic.clicks(4096))


def ads(folder: Path) -> None:
    def build() -> None:
        click = paddle.static.data("click", [-1, 1], "int64")
        ids = [paddle.static.data(slot, [-1, 1], "int64") for slot in synthetic.AD_IDS]
        dense = paddle.static.data("dense", [-1, synthetic.AD_DENSE_WIDTH], "float32")
        chance = networks.AdModel()(ids, dense)
        paddle.static.auc(chance, click, num_thresholds=255, slide_steps=0)
        loss = F.log_loss(chance, click.astype("float32")).mean()
        paddle.optimizer.Adam(0.01, lazy_mode=True).minimize(loss)

    save_sample(folder, build)
    files = {"day1/part-0": 600, "day1/part-1": 400, "day2/part-0": 1000, "held_out/part-0": 500}
    for seed, (name, rows) in enumerate(files.items(), 1):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(synthetic.ad_lines(rows, seed))


def cnn_train(folder: Path) -> None:
    data = synthetic.stripes(256)

    def build() -> None:
        paddle.optimizer.Momentum(0.02, 0.9).minimize(class_loss(networks.ConvNet(), data))

    save_sample(folder, build, data)
