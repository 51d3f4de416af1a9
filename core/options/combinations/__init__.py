"""Which options go with which, and with which kind of input. The first broken rule is reported.

Each command has its table in the module of its name. What depends on a program's contents,
such as a table that cannot be cached, is for the code that reads the program to refuse.
"""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Generic, Literal

from msgspec import Struct

from ...errors import InputError
from ..declaration import AnyOptions, flag_name

InputKind = Literal[
    "inference",
    "training",
    "several programs",
    # What `train` is given.
    "no split",
    "ray",
    "fleet",
    "no parties",
    "all parties",
    # The folder of a side that runs its own command, and any other.
    "tls",
    "no tls",
    "no label",
    "no federation",
    # A federated split: as a trial in one command, or as one of its sides.
    "all clients",
    "federated server",
    "federated client",
    "no hash tables",
]

USE_RAY = "Use --runtime ray, which can do that."


class Conflict(Struct, Generic[AnyOptions], frozen=True):
    """Refuses any of `options` that is not at its default, if `when` holds and the input is `on`.

    `cause` may name the {flag}, the {input}'s path, and any other option's value.
    """

    options: Sequence[str]
    cause: str
    remedy: str = "Leave it out."
    when: Callable[[AnyOptions], object] = lambda _: True
    on: InputKind | None = None
    # The option would change nothing. In a config file, which may serve several models or have
    # been written by an earlier conversion, that is only a warning.
    is_harmless: bool = False


def check_combinations(
    conflicts: Sequence[Conflict[AnyOptions]],
    options: AnyOptions,
    path: Path | None = None,
    kinds: Collection[InputKind] = (),
    configured: Collection[str] = (),
) -> list[str]:
    """Raises InputError for the first conflict, and returns the warnings.

    `path` and `kinds` describe the input, once it has been read. `configured` names the options
    that came from a config file.
    """
    values, changed = options.flat(), options.changed()
    declarations, warnings = options.declarations(), []
    for conflict in conflicts:
        names = [name for name in conflict.options if name in changed]
        applies = names and (conflict.on is None or conflict.on in kinds)
        if not (applies and conflict.when(options)):
            continue
        for name in names:
            is_negated = values[name] is False and declarations[name].negatable
            flag = flag_name(f"no_{name}" if is_negated else name)
            cause = conflict.cause.format(**values, flag=flag, input=path)
            if not (conflict.is_harmless and name in configured):
                raise InputError(cause, conflict.remedy)
            warnings.append(cause.removesuffix("."))
    return warnings
