"""Inference models, trained here and exported with a dynamic batch."""

from collections.abc import Callable
from pathlib import Path

import networks
import numpy as np
import paddle
import paddle.nn.functional as F
import synthetic
from paddle import nn
from saving import FORMAT, SUFFIX, Arrays, save_arrays, strip_callstacks

STEPS, BATCH, TEST_ROWS, SAVED_ROWS = 400, 64, 1024, 16


def train(model: nn.Layer, data: Arrays) -> None:
    parameters = {p.name: p for p in model.parameters()}
    shapes = {name: p.shape for name, p in parameters.items()}
    for name, value in synthetic.starting_parameters(shapes).items():
        parameters[name].set_value(value)
    rate = paddle.optimizer.lr.CosineAnnealingDecay(0.01, STEPS)
    optimizer = paddle.optimizer.Adam(rate, parameters=model.parameters())
    for row in range(0, STEPS * BATCH, BATCH):
        *inputs, label = (paddle.to_tensor(array[row : row + BATCH]) for array in data.values())
        F.cross_entropy(model(*inputs), label).backward()
        optimizer.step()
        optimizer.clear_grad()
        rate.step()


def export(model: nn.Layer, feeds: Arrays, prefix: Path) -> None:
    specs = [
        paddle.static.InputSpec([None, *array.shape[1:]], array.dtype.name, name)
        for name, array in feeds.items()
    ]
    static = paddle.jit.to_static(model, specs, full_graph=True)
    static.eval()
    paddle.jit.save(static, str(prefix))
    prefix.with_suffix(".pdiparams.info").unlink(missing_ok=True)
    strip_callstacks(prefix.with_suffix(SUFFIX))


def predict(prefix: Path, feeds: Arrays) -> np.ndarray:
    config = paddle.inference.Config(f"{prefix}{SUFFIX}", f"{prefix}.pdiparams")
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    for name, array in feeds.items():
        predictor.get_input_handle(name).copy_from_cpu(array)
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()


def save_sample(folder: Path, network: type[nn.Layer], task: Callable[..., Arrays]) -> None:
    """Train and export, then print the saved files' accuracy on rows not trained on."""
    paddle.disable_static()
    feeds = task(TEST_ROWS, seed=1)
    label = feeds.pop("label")
    prefix = folder / FORMAT / "inference"
    with paddle.utils.unique_name.guard():
        model = network()
        train(model, task(STEPS * BATCH))
        export(model, feeds, prefix)
    save_arrays(folder / "inputs.npz", {name: array[:SAVED_ROWS] for name, array in feeds.items()})
    accuracy = np.mean(predict(prefix, feeds).argmax(1) == label[:, 0])
    print(f"{folder.name}/{FORMAT}: accuracy {accuracy:.1%}")


def cnn(folder: Path) -> None:
    save_sample(folder, networks.ConvNet, synthetic.stripes)


def transformer(folder: Path) -> None:
    save_sample(folder, networks.Encoder, synthetic.sequences)


def loop(folder: Path) -> None:
    save_sample(folder, networks.Recurrent, synthetic.series)
