"""`--data 'clients/{client}'`: each trainer has files of its own, which only it ever opens."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from .data_files import find_data_files
from .position import Deal, Mark, Position
from .reading_options import ReadingOptions
from .schema import Schema
from .sources import BatchSource, Files, Marked

CLIENT = "{client}"


class OwnFiles(BatchSource):
    """Each mark says of which data it is, since one client may have new files and another not."""

    def __init__(
        self, patterns: Sequence[str], schema: Schema, batch_size: int, options: ReadingOptions
    ) -> None:
        super().__init__(schema, batch_size, options)
        self._patterns, self._earlier = patterns, Position()

    @property
    def identity(self) -> str:
        return CLIENT

    def position(self, marks: Sequence[Mark]) -> Position:
        """A client that has read nothing yet, or is not in this job, stays where it was."""
        kept = dict(enumerate(self._earlier.marks))
        kept |= {rank: mark for rank, mark in enumerate(marks) if mark.identity or rank not in kept}
        return super().position([*kept.values()])

    def resumed(self, position: Position) -> BatchSource:
        source = copy(self)
        source._earlier = position if position.identity == CLIENT else Position()
        return source

    def _marked(self, position: Position, rank: int, start: int, stop: int | None) -> Marked:
        names = [pattern.replace(CLIENT, str(rank)) for pattern in self._patterns]
        files = Files(find_data_files(names), self.schema, self.batch_size, self.options)
        mark, earlier = Mark(identity=files.identity), self._start
        if [m.identity for m in self._earlier.marks[rank : rank + 1]] == [files.identity]:
            mark, earlier = self._earlier.marks[rank], self._earlier
        own = replace(earlier, identity=files.identity, deals=(Deal(self.batch_size, (mark,)),))
        reading = files.resumed(own).batches(0, 1, start, stop)
        yield from ((batch, reading.mark) for batch in reading)
        yield None, reading.mark
