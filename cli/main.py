"""The `ampify` command, and the exit code of each kind of failure."""

import gc
import os
import sys
from importlib import import_module

import click

from ampify.core.errors import AmpifyError, InputError, RunError, did_you_mean

from .console import console, error, print_json

_COMMANDS = ("convert", "inspect", "verify", "record", "train", "export", "predict")


class _InterruptedError(AmpifyError):
    exit_code = 130


class _Commands(click.Group):
    """Imports only the command that runs."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            if context.resilient_parsing:
                return None
            context.fail(f"No such command {name!r}. {did_you_mean(name, _COMMANDS)}".strip())
        command: click.Command = import_module(f".{name}", __package__).command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ampify", message="%(package)s %(version)s")
def ampify() -> None:
    """Deploy or train a saved PaddlePaddle program, without the model's code.

    \b
    Examples:
      ampify convert det --target auto --inputs feeds -o det_fast
      ampify verify det det_fast --inputs feeds

    \b
      ampify convert program --level O0 -o model
      ampify train model --data day1 --eval-data held_out --checkpoint run
      ampify export model --params run -o served
      ampify predict served --data day2 -o scores.csv

    \b
    Exit codes: 0 done, 1 a check failed, 2 bad usage or input, 3 the environment failed.

    \b
    Shell completion (also zsh_source, fish_source):
      eval "$(_AMPIFY_COMPLETE=bash_source ampify)"
    """


def run(arguments: list[str]) -> int:
    """Runs the command, and returns its exit code."""
    console.json, console.quiet = "--json" in arguments, False
    try:
        return int(ampify.main(arguments, "ampify", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as usage:
        usage.show()
        return usage.exit_code
    except click.UsageError as usage:
        command = usage.ctx.command_path if usage.ctx else "ampify"
        return _failed(InputError(usage.format_message(), f"See `{command} --help`."))
    except AmpifyError as failure:
        return _failed(failure)
    except MemoryError:
        return _failed(RunError("ampify ran out of memory.", "Give it more, and run it again."))
    except OSError as failure:
        return _failed(RunError(f"the system refused: {failure}."))
    except click.Abort:
        return _failed(_InterruptedError("interrupted."))
    except Exception as failure:
        if os.environ.get("AMPIFY_DEBUG"):
            raise
        return _failed(
            InputError(
                f"ampify could not make sense of its input ({type(failure).__name__}: {failure}).",
                "If the files are sound, this is a bug: report it with the traceback that "
                "AMPIFY_DEBUG=1 shows.",
            )
        )


def _failed(failure: AmpifyError) -> int:
    error(failure.cause, failure.remedy)
    if console.json:
        print_json({"passed": False, "failures": [str(failure)], "exit_code": failure.exit_code})
    return failure.exit_code


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] in (["convert"], ["inspect"]):
        # These build one graph and exit, so collecting garbage would only walk it again and again.
        gc.disable()
        # NumPy's BLAS threads spin for a while after import, on the cores that round the weights.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    code = run(arguments)
    gc.freeze()
    sys.exit(code)
