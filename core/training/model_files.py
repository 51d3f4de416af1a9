"""Finds a training program's files."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..analysis.graph import AFTER_MINIMIZE, TrainingGraph, analyse, is_training
from ..checkpoint.parameter_files import matching
from ..errors import InputError
from ..formats.folders import load_program
from ..formats.pdparams import checkpoint_files, read_checkpoint
from ..formats.programs import looks_like_program, read_program
from ..formats.tensors import Array
from ..ir.edit import copy_program
from ..ir.model import Program
from ..options.config_file import recorded_options
from ..options.convert import ConvertOptions
from ..partition.hashed.finding import find_hash_tables
from ..partition.plan import Placement
from ..passes.plain import make_runnable
from ..passes.rates import last_values
from ..passes.table_optimizer import adopt_table_optimizer


@dataclass(frozen=True)
class Model:
    """A main program, with the startup program and the checkpoint that lie beside it."""

    path: Path
    main: Program
    graph: TrainingGraph
    startup: Program | None
    saved: dict[str, Array]
    # What --hash-tables was given.
    globs: tuple[str, ...] = ()

    def hash_tables(self) -> list[Placement]:
        found = find_hash_tables(self.main, self.graph, self.startup, self.globs, warnings=[])
        return [table.placement() for table in found.values()]

    def copy(self) -> "Model":
        main, startup = copy_program(self.main), self.startup and copy_program(self.startup)
        graph = analyse(main)
        assert graph
        return replace(self, main=main, graph=graph, startup=startup)

    def started(self) -> set[str]:
        """The tensors to which these files give a value."""
        startup = self.startup
        made = last_values(startup).keys() - {v.name for v in startup.inputs} if startup else set()
        return made | self.saved.keys()


def load_model(model: Path, conversion: ConvertOptions | None = None) -> Model:
    """An original gets the --table-optimizer of the `conversion` that it is to be held to."""
    files = _program_files(model)
    training = [file for file in files if is_training(read_program(file))] if files[1:] else []
    path, main = load_program(training[0] if len(training) == 1 else model)
    startup = next(_startups(path, main), None)
    make_runnable(main, startup)
    adopt_table_optimizer(path, main, startup, conversion)
    graph = analyse(main)
    if graph is None:
        cause = f"{path} has no gradient or optimizer ops, so it cannot be trained."
        raise InputError(cause, AFTER_MINIMIZE)
    saved: dict[str, Array] = {}
    stored = main.persistables()
    for file in checkpoint_files(path):
        saved |= matching(read_checkpoint(file, stored), stored, file)
    options = recorded_options(path.parent)
    return Model(path, main, graph, startup, saved, options.update.hash_tables if options else ())


def _program_files(folder: Path) -> list[Path]:
    return [
        file for file in sorted(folder.glob("*")) if file.is_file() and looks_like_program(file)
    ]


def _startups(path: Path, main: Program) -> Iterator[Program]:
    """Those that are named so come first. Any other is known by making what `main` stores."""
    twin = path.name.replace("main", "startup")
    others = [file for file in _program_files(path.parent) if file != path]
    for file in sorted(others, key=lambda file: (file.name != twin, "startup" not in file.name)):
        if "startup" in file.name:
            yield read_program(file)
            continue
        with suppress(InputError):
            program = read_program(file)
            fits = program.format == main.format and not (is_training(program) or program.feeds())
            if fits and last_values(program).keys() & main.persistables().keys():
                yield program
