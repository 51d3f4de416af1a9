"""How an option is declared, and how flat names become nested structs and back."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, NamedTuple, TypeVar

from ..errors import InputError, did_you_mean
from .parsers import Parser

AnyOptions = TypeVar("AnyOptions", bound="Options")


class Declaration(NamedTuple):
    default: Any
    parse: Parser
    # None for an option that has no flag.
    help: str | None
    metavar: str | None
    # The default in words, where its value would not tell a user enough.
    shown: str | None
    # The heading in `--help`, if it is not the struct's.
    heading: str | None
    short: str | None
    repeats: bool
    negatable: bool
    required: bool


def option(
    default: Any,
    parse: Parser,
    help: str | None = None,
    metavar: str | None = None,
    *,
    shown: str | None = None,
    heading: str | None = None,
    short: str | None = None,
    repeats: bool = False,
    negatable: bool = False,
    required: bool = False,
) -> Any:
    """A field of an `Options` struct. `batch_size` is also `--batch-size`."""
    declaration = Declaration(
        default, parse, help, metavar, shown, heading, short, repeats, negatable, required
    )
    return field(default=default, metadata={"declaration": declaration})


def nested(kind: type[AnyOptions]) -> AnyOptions:
    """A field that holds another struct. Users name its options without a prefix."""
    return field(default_factory=kind)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A struct whose fields are each an `option` or `nested`. Values are parsed as it is made."""

    # Where `--help` lists its flags.
    heading: ClassVar[str] = "Options"

    def __post_init__(self) -> None:
        for member in fields(self):
            declaration, given = member.metadata.get("declaration"), getattr(self, member.name)
            if declaration is None or (given is None and declaration.default is None):
                continue
            try:
                object.__setattr__(self, member.name, declaration.parse(given))
            except ValueError as remedy:
                name = member.name.replace("_", "-")
                raise InputError(f"{given!r} is not a valid {name}.", str(remedy)) from None

    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        """Each option by name, the nested ones too, in the order in which they are declared."""
        found: dict[str, Declaration] = {}
        for name, member in _members(cls):
            if isinstance(member, Declaration):
                found[name] = member._replace(heading=member.heading or cls.heading)
            else:
                found |= member.declarations()
        return found

    @classmethod
    def of(cls: type[AnyOptions], /, **given: Any) -> AnyOptions:
        """The struct for options as a user names them. None stands for the default."""
        given = known_keys(given, cls.declarations())
        values: dict[str, Any] = {}
        for name, member in _members(cls):
            if not isinstance(member, Declaration):
                names = member.declarations()
                values[name] = member.of(**{key: given[key] for key in names if key in given})
            elif given.get(name) is not None:
                values[name] = given[name]
        return cls(**values)

    def flat(self) -> dict[str, Any]:
        """Each option's value by name: what `of` would take to make this struct."""
        values: dict[str, Any] = {}
        for name, member in _members(type(self)):
            value = getattr(self, name)
            values |= {name: value} if isinstance(member, Declaration) else value.flat()
        return values

    def changed(self) -> list[str]:
        """The names of the options that do not have their defaults."""
        declarations = self.declarations()
        return [name for name, value in self.flat().items() if value != declarations[name].default]


def _members(kind: type[Options]) -> Iterator[tuple[str, Declaration | type[Options]]]:
    for member in fields(kind):
        is_nested = member.default_factory is not MISSING
        held: Any = member.default_factory if is_nested else member.metadata["declaration"]
        yield member.name, held


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def known_keys(table: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """The table with its keys spelled as in `names`. Hyphens stand for underscores."""
    found: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        if name not in names:
            remedy = f"{did_you_mean(name, names)}The options are {', '.join(names)}."
            raise InputError(f"{key!r} is not an option.", remedy)
        if name in found:
            raise InputError(f"{name} is given twice.", "Remove one of them.")
        found[name] = value
    return found
