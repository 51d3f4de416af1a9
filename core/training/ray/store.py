"""A role's programs and stored tensors, and its own file of a checkpoint."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from ...errors import InputError
from ...execution.session import Session
from ...formats.arrays import read_arrays
from ...formats.programs import parse_program
from ...formats.tensors import Array
from ...ir.model import Program
from ...partition.plan import SplitPlan
from ..parameter_files import matching


class Store:
    """Programs come as bytes, so that a role needs no access to the converted folder."""

    def __init__(
        self,
        plan: SplitPlan,
        files: Mapping[str, bytes],
        role: str,
        seed: int,
        prefix: str = "",
        device: str = "cpu",
    ) -> None:
        self._plan, self._files, self._role, self._prefix = plan, files, role, prefix
        self._programs: dict[tuple[str, int], Program] = {}
        self.session = Session(device)
        startup = self.program("startup")
        self.stored = startup.persistables()
        if startup.body.ops:
            self.session.seed(seed)
            self.session.run(startup)

    def program(self, stem: str, task: int = 0) -> Program:
        if (stem, task) not in self._programs:
            file = self._plan.file(self._role, self._prefix + stem, task)
            self._programs[stem, task] = parse_program(self._files[file])
        return self._programs[stem, task]

    def tensors(self) -> Iterator[tuple[str, Array]]:
        return ((name, self.session.get(name)) for name in self.stored)

    def restore(self, path: Path) -> None:
        found = matching(read_arrays(path), self.stored, path)
        if missing := [name for name in self.stored if name not in found]:
            raise InputError(f"{path} lacks {missing[0]}.", "It is another model's checkpoint.")
        self.session.update(found)
