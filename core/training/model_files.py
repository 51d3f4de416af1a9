"""Finds a training program's files."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ..analysis.graph import AFTER_MINIMIZE, TrainingGraph, analyse
from ..analysis.program_files import find_startup, load_main
from ..checkpoint.parameter_files import matching
from ..checkpoint.signature import Signature, placed_arrays, signature_of
from ..errors import InputError
from ..formats.tensors import Array
from ..formats.weights.pdparams import checkpoint_files, read_checkpoint
from ..ir.edit import copy_program
from ..ir.model import Program
from ..options.config_file import recorded_options
from ..options.convert import ConvertOptions
from ..options.transforms import Transforms, read_transforms
from ..partition.hashed.finding import find_hash_tables
from ..partition.placement import Placement
from ..passes.feature_ops import add_feature_ops
from ..passes.plain import make_runnable
from ..passes.rates import last_values
from ..passes.table_optimizer import adopt_table_optimizer


@dataclass(frozen=True)
class TrainingModel:
    """A main program, with the startup program and the checkpoint that lie beside it."""

    path: Path
    main: Program
    graph: TrainingGraph
    startup: Program | None
    saved: dict[str, Array]
    # What --hash-tables was given.
    globs: tuple[str, ...] = ()
    transforms: Transforms = field(default_factory=dict)

    def hash_tables(self) -> list[Placement]:
        found = find_hash_tables(self.main, self.graph, self.startup, self.globs, warnings=[])
        return [table.placement() for table in found.values()]

    def signature(self) -> Signature:
        return signature_of(self.main, self.startup, self.started(), self.transforms)

    def copy(self) -> "TrainingModel":
        main = copy_program(self.main)
        startup = self.startup and copy_program(self.startup)
        graph = analyse(main)
        assert graph
        return replace(self, main=main, graph=graph, startup=startup)

    def started(self) -> set[str]:
        """The tensors to which these files give a value."""
        startup = self.startup
        made = last_values(startup).keys() - {v.name for v in startup.inputs} if startup else set()
        return made | self.saved.keys()


def load_model(
    model: Path, conversion: ConvertOptions | None = None, features: Transforms | None = None
) -> TrainingModel:
    """An original gets the tables' update and the `features` of the `conversion` that it is to be
    held to."""
    path, main = load_main(model)
    _, startup = find_startup(path, main) or (None, None)
    make_runnable(main, startup)
    options = recorded_options(path.parent)
    transforms = read_transforms(path.parent)
    if features and not transforms:
        add_feature_ops(main, transforms := dict(features))
    # A program that was never converted still gets the lazy Adam that it asks for.
    as_converted = None if options else ConvertOptions()
    adopt_table_optimizer(path, main, startup, conversion or as_converted)
    graph = analyse(main)
    if graph is None:
        cause = f"{path} has no gradient or optimizer ops, so it cannot be trained."
        raise InputError(cause, AFTER_MINIMIZE)
    saved: dict[str, Array] = {}
    stored = main.persistables()
    for file in checkpoint_files(path):
        signature = partial(signature_of, main, startup, (), transforms)
        arrays = placed_arrays(read_checkpoint(file, stored), signature, file)
        saved |= matching(arrays, stored, file)
    globs = options.update.hash_tables if options else ()
    return TrainingModel(path, main, graph, startup, saved, globs, transforms)
