"""Flags made from core's declarations of options, and help in titled groups."""

import glob
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from ampify.core.options import parsers
from ampify.core.options.declaration import Declaration, Options, flag_name

# Whether a path exists or can be read is for core to say, in its own words.
PATH = click.Path(path_type=Path, readable=False)
_COMMON = "Most jobs need only these"


class Word(click.types.StringParamType):
    """Offers choices in help and completion, and leaves the checking of spellings to core."""

    name = "word"

    def __init__(self, choices: Sequence[str]) -> None:
        self.choices = choices

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "|".join(self.choices)

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        return [CompletionItem(word) for word in self.choices if word.startswith(incomplete)]


class GroupedOption(click.Option):
    """An option that belongs to a group, and is None unless it is given."""

    group = "Options"


class GroupedCommand(click.Command):
    """Help shows the flags in `common` first, and the rest in their groups.

    Each flag in `globbed` takes all the words that follow it, as the shell gives them for a glob.
    """

    def __init__(
        self, *args: Any, common: Sequence[str] = (), globbed: Sequence[str] = (), **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._common, self._globbed = common, globbed

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _repeating_flags(self, args, self._globbed))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {_COMMON: []} if self._common else {}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                is_common = not set(param.opts).isdisjoint(self._common)
                title = _COMMON if is_common else getattr(param, "group", "Output")
                groups.setdefault(title, []).append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)


def flags_of(kind: type[Options]) -> list[click.Parameter]:
    """The flags of a struct of options. They pass on text, which core parses."""
    declared = kind.declarations().items()
    return [_flag_of(name, each) for name, each in declared if each.help is not None]


def _flag_of(name: str, declared: Declaration) -> GroupedOption:
    spelling = flag_name(name)
    if declared.negatable:
        spelling += f"/{flag_name(f'no_{name}')}"
    settings: dict[str, Any] = {"metavar": declared.metavar, "multiple": declared.repeats}
    if isinstance(declared.parse, parsers.Choice):
        settings["type"] = Word(declared.parse.words)
    elif declared.parse in (parsers.path, parsers.path_as_given):
        settings["type"] = PATH
    elif declared.parse is parsers.flag:
        settings["is_flag"] = True
    default = None if declared.required else declared.shown or _in_words(declared.default)
    help = f"{declared.help} [{default}]".lstrip() if default else str(declared.help)
    names = [declared.short, spelling] if declared.short else [spelling]
    if not (declared.repeats or declared.required):
        settings["default"] = None
    made = GroupedOption(names, help=help, required=declared.required, **settings)
    made.group = str(declared.heading)
    return made


def _in_words(default: object) -> str | None:
    if default is None or default is False or default == ():
        return None
    if default is True:
        return "on"
    return f"{default:g}" if isinstance(default, float) else str(default)


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that the user typed, so that core's defaults and a config file fill the rest."""
    return {name: value for name, value in flags.items() if value not in (None, ())}


def _repeating_flags(command: click.Command, args: list[str], flags: Sequence[str]) -> list[str]:
    """The shell turns `--init d*.npz` into several words. This gives each of them the flag, so
    that none is taken for an argument. The command's first argument is never among them."""
    options = (p for p in command.params if isinstance(p, click.Option))
    valued = {name for option in options if not option.is_flag for name in option.opts}
    words, last, has_argument = list[str](), "", False
    for before, word in pairwise(["", *args]):
        if before in valued:
            pass
        elif word.startswith("-"):
            last = word.partition("=")[0]
        elif not has_argument:
            has_argument, last = True, ""
        elif last in flags:
            words.append(last)
        if os.name == "nt" and words and words[-1] in flags:
            # There the shell leaves a glob to the program.
            *earlier, word = sorted(glob.glob(word)) or [word]  # noqa: PTH207
            for match in earlier:
                words += [match, words[-1]]
        words.append(word)
    return words
