"""Takes out of a saved training program what only its author's process, or fleet, could run."""

from ..ir.dataflow import upstream
from ..ir.edit import remove_ops
from ..ir.model import Program
from .pipeline import TrainingProgram
from .rates import last_values


def plain_form(training: TrainingProgram) -> None:
    if fed := readers_as_feeds(training.main):
        training.notes.append(f"the DataLoader's reader was removed: feed {', '.join(fed)} by name")
    make_runnable(training.main, training.startup)
    training.invalidate()


def make_runnable(main: Program, startup: Program | None) -> None:
    readers_as_feeds(main)
    store_densely(main)
    retype_aucs(main)
    if startup:
        readers_as_feeds(startup)
        store_densely(startup)
        fit_metric_state(main, startup)


def readers_as_feeds(program: Program) -> list[str]:
    """A reader's queue is not saved, so what it gave becomes feeds. Returns their names."""
    reads = [op for op in program.body.ops if op.type == "read"]
    makers = upstream(value for op in reads for value in op.operands())
    makers.update(op for op in program.body.ops if op.type == "create_py_reader")
    remove_ops(program, [*reads, *makers])
    fed = [value for op in reads for value in op.results()]
    for value in fed:
        value.producer = None
    program.inputs += fed
    return [value.name for value in fed]


def store_densely(program: Program) -> None:
    """`sparse_embedding` declares its table as SelectedRows, which only Paddle's servers fill."""
    for value in program.values():
        if value.form == "rows" and value.cell.persistable and not value.name.endswith("@GRAD"):
            value.form = "dense"


def retype_aucs(program: Program) -> None:
    """PIR declares an AUC as int64 and computes it in float64, on which a cast of it fails."""
    for op in program.walk():
        read = op.input("x") if op.kind == "cast" else None
        if read and read.producer and read is read.producer.output("auc"):
            read.dtype = "float64"


def fit_metric_state(main: Program, startup: Program) -> None:
    """Paddle fills a windowless `auc`'s counts in a shape that the op's first run then changes."""
    started = last_values(startup)
    for count in (value for op in main.walk() if op.kind == "auc" for value in op.operands()):
        made = started.get(count.name)
        fill = made.producer if made and count.size and made.size != count.size else None
        if made and fill and fill.kind == "full" and not fill.operands():
            made.shape = fill.attrs["shape"] = count.shape
