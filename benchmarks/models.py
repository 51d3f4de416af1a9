"""Save large, seeded, untrained models: ProgramDesc under Paddle 2, PIR under Paddle 3.

    python benchmarks/models.py FOLDER [MODEL ...] [--ops N]

`training_programs` also builds them live, for a comparison with Paddle's own rewrite:

    training_programs(*TRAINING["bert_train"], decorate=paddle.static.amp.decorate)
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn
from paddle.optimizer import AdamW, Momentum, Optimizer
from paddle.static import Program, data

SUFFIX = ".pdmodel" if paddle.__version__.startswith("2.") else ".json"
SEQUENCE_LENGTH = 128
# A matmul, an add and a relu, their three gradients, and two updates.
OPS_PER_MLP_LAYER = 8

FeedsAndFetches = tuple[list[Tensor], list[Tensor]]


class Bert(nn.Layer):
    """BERT-base: embeddings, a 12-layer encoder and a pooler."""

    def __init__(self, width: int = 768) -> None:
        super().__init__()
        self.words = nn.Embedding(30522, width)
        self.positions = nn.Embedding(512, width)
        self.segments = nn.Embedding(2, width)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(0.1)
        layer = nn.TransformerEncoderLayer(width, 12, 4 * width, activation="gelu", act_dropout=0)
        self.encoder = nn.TransformerEncoder(layer, 12)
        self.pooler = nn.Linear(width, width)

    def forward(self, tokens: Tensor, segments: Tensor) -> Tensor:
        positions = self.positions(paddle.arange(SEQUENCE_LENGTH, dtype="int64"))
        embedded = self.words(tokens) + positions + self.segments(segments)
        return paddle.tanh(self.pooler(self.encoder(self.dropout(self.norm(embedded)))[:, 0]))


def resnet50(training: bool = False) -> FeedsAndFetches:
    return _apply(paddle.vision.models.resnet50(), [data("image", [-1, 3, 224, 224])], training)


def bert_base(training: bool = False) -> FeedsAndFetches:
    feeds = [data(name, [-1, SEQUENCE_LENGTH], "int64") for name in ("tokens", "segments")]
    return _apply(Bert(), feeds, training)


def _apply(model: nn.Layer, feeds: list[Tensor], training: bool) -> FeedsAndFetches:
    for layer in model.sublayers(include_self=True):
        layer.training = training
    return feeds, [model(*feeds)]


def _class_loss(logits: Tensor) -> Tensor:
    return F.cross_entropy(logits, data("label", [-1, 1], "int64"))


def resnet50_loss() -> Tensor:
    _, [logits] = resnet50(training=True)
    return _class_loss(logits)


def bert_loss() -> Tensor:
    _, [pooled] = bert_base(training=True)
    return _class_loss(nn.Linear(pooled.shape[-1], 2)(pooled))


def mlp_loss(ops: int = 10_000, width: int = 16) -> Tensor:
    """A stack deep enough that the training program has about `ops` ops."""
    x = data("x", [-1, width])
    for _ in range(max(1, ops // OPS_PER_MLP_LAYER)):
        x = F.relu(nn.Linear(width, width)(x))
    return _class_loss(x)


INFERENCE = {"resnet50": resnet50, "bert_base": bert_base}
TRAINING = {
    "resnet50_train": (resnet50_loss, partial(Momentum, 0.01, 0.9)),
    "bert_train": (bert_loss, partial(AdamW, 1e-4)),
    "mlp_train": (mlp_loss, partial(Momentum, 0.01, 0.9)),
}


@contextmanager
def _new_programs() -> Iterator[tuple[Program, Program]]:
    paddle.enable_static()
    paddle.seed(0)
    main, startup = Program(), Program()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        yield main, startup


def training_programs(
    loss: Callable[[], Tensor],
    optimizer: Callable[[], Optimizer],
    decorate: Callable[[Optimizer], Optimizer] = lambda optimizer: optimizer,
) -> tuple[Program, Program]:
    """Build the main and startup programs; `decorate` may wrap the optimizer."""
    with _new_programs() as programs:
        decorate(optimizer()).minimize(loss())
    return programs


def save_inference(folder: Path, build: Callable[[], FeedsAndFetches]) -> None:
    executor = paddle.static.Executor(paddle.CPUPlace())
    with _new_programs() as (_, startup), paddle.static.scope_guard(paddle.static.Scope()):
        feeds, fetches = build()
        executor.run(startup)
        paddle.static.save_inference_model(str(folder / "inference"), feeds, fetches, executor)


def save(folder: Path, name: str, ops: int = 10_000) -> None:
    """Write one of INFERENCE or TRAINING into `folder`; `ops` sizes mlp_train."""
    folder.mkdir(parents=True, exist_ok=True)
    if name in INFERENCE:
        save_inference(folder, INFERENCE[name])
        return
    loss, optimizer = TRAINING[name]
    programs = training_programs(partial(mlp_loss, ops) if loss is mlp_loss else loss, optimizer)
    for stem, program in zip(("main", "startup"), programs, strict=True):
        paddle.save(program, str(folder / f"{stem}{SUFFIX}"))


def main() -> None:
    known = [*INFERENCE, *TRAINING]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="each model goes into FOLDER/MODEL")
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(known)} (default: all)")
    parser.add_argument("--ops", type=int, default=10_000, help="ops in mlp_train")
    arguments = parser.parse_args()
    for name in set(arguments.models) - set(known):
        parser.error(f"unknown model {name}; choose from {', '.join(known)}")
    for name in arguments.models or known:
        save(arguments.folder / name, name, arguments.ops)


if __name__ == "__main__":
    main()
