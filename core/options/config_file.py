"""ampify.toml, in and out."""

import codecs
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ..errors import InputError
from ..files.inputs import read_bounded
from .convert import ConvertOptions
from .declaration import Options, known_keys

CONFIG_NAME = "ampify.toml"
SCHEMA_VERSION = 1

Stored = TypeVar("Stored")

_MOST_BYTES = 2**24
_HEADER = "# Repeat this conversion with: ampify convert MODEL --config ampify.toml\n"


def read_config(path: Path) -> dict[str, Any]:
    """The options in the file, by their names with underscores."""
    table = _parse(path)
    version = table.pop("schema_version", SCHEMA_VERSION)
    try:
        if version != SCHEMA_VERSION:
            raise InputError(f"its schema_version is {version!r}.", "Upgrade ampify to read it.")
        names = [name for name in ConvertOptions.declarations() if name != "config"]
        table = known_keys(table, names)
        ConvertOptions.of(**table)  # so that a bad value is blamed on the file
    except InputError as error:
        raise InputError(f"{path}: {error.cause}", error.remedy) from None
    return table


def recorded_options(folder: Path) -> ConvertOptions | None:
    """What the folder was converted with, if it has a config that can be read."""
    with suppress(InputError):
        return ConvertOptions.of(**read_config(folder / CONFIG_NAME))
    return None


def configured_target(folder: Path) -> str:
    return (recorded_options(folder) or ConvertOptions()).precision.target


def read_struct(path: Path, kind: type[Stored], remedy: str) -> Stored:
    """Another TOML file that ampify wrote, as the msgspec struct that it was made from."""
    import msgspec

    try:
        return msgspec.convert(_parse(path), kind)
    except msgspec.ValidationError as error:
        cause = f"{path} is damaged, or of a later release: {error}."
        raise InputError(cause, remedy) from None
    except InputError as error:
        raise InputError(error.cause, remedy) from None


def struct_text(struct: object) -> str:
    import msgspec
    import tomli_w

    return tomli_w.dumps(msgspec.to_builtins(struct))


def _parse(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    data = read_bounded(path, _MOST_BYTES)
    if not data:
        raise InputError(f"{path} is empty.", "Write it again, or leave --config out.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text.", "Save it again as UTF-8.") from None
    try:
        return dict(tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n")))
    except (ValueError, RecursionError) as error:
        remedy = 'Write one option a line, such as: level = "O2"'
        raise InputError(f"{path} is not valid TOML: {error}.", remedy) from None


def options_table(options: ConvertOptions, trains: bool) -> dict[str, Any]:
    """The options that bear on this kind of conversion, as plain data."""
    structs: list[Options] = [options.precision, options.gates]
    if options.precision.target == "auto":
        structs.append(options.auto)
    if trains:
        structs += [options.scaling, options.update]
    if options.split.splits:
        structs.append(options.split)
    values = (item for struct in structs for item in struct.flat().items())
    table = {name: value for name, value in values if value is not None}
    if options.files.fingerprint and any(region.ops for region in options.precision.region):
        table["fingerprint"] = options.files.fingerprint
    table["region"] = [
        {name: value for name, value in region.flat().items() if value not in (None, ())}
        for region in table.pop("region")
    ]
    return table


def config_text(table: dict[str, Any]) -> str:
    import tomli_w

    options = {key: value for key, value in table.items() if key != "region"}
    parts = [_HEADER + tomli_w.dumps({"schema_version": SCHEMA_VERSION, **options})]
    # tomli-w would fold short regions into one inline array, which is harder to edit.
    parts += [f"[[region]]\n{tomli_w.dumps(region)}" for region in table["region"]]
    return "\n".join(parts)
