"""`ampify convert`."""

from pathlib import Path
from typing import Any

import click

from ampify import core
from ampify.core.options import DTYPES, LEVELS, LOSS_SCALINGS, MODES, RUNTIMES

from .console import common_options, console, finish, print_json, terminal_progress, warn
from .convert_summary import show_conversion, show_conversions
from .flags import (
    PATH,
    GroupedCommand,
    Word,
    agreement_flags,
    flag,
    gates,
    given,
    group,
    target_flag,
)
from .folders import finish_folder, tell

_FLAGS = [
    *group(
        "Files",
        flag("-o", "--output", type=PATH, metavar="DIR", help="Where to write. [./NAME_amp]"),
        flag("--force", is_flag=True, help="Replace what an earlier convert wrote there."),
        flag("--dry-run", is_flag=True, help="Decide and report, but write nothing."),
        flag("--params", type=PATH, help="The weight file or folder, if not beside the program."),
        flag("--no-params", is_flag=True, help="Rewrite the program alone, for its fp32 weights."),
        flag("--startup", type=PATH, help="A training program's startup program."),
        flag("--config", type=PATH, help="A TOML file of these options. Flags win over it."),
    ),
    *group(
        "Precision",
        target_flag("[gpu]"),
        flag("--level", type=Word(LEVELS), help="How much to lower. [O1]"),
        flag("--dtype", type=Word(DTYPES), help="The low precision. [float16]"),
        flag("--promote/--no-promote", help="Run ops with mixed inputs in fp32. [on; off at O2]"),
        flag("--keep-io-types/--no-keep-io-types", help="Keep feeds and fetches fp32. [on]"),
    ),
    *group(
        "Overrides",
        flag("--white-list", multiple=True, metavar="OPS", help="Ops to lower, with commas."),
        flag("--black-list", multiple=True, metavar="OPS", help="Ops to keep in fp32."),
        flag("--black-vars", multiple=True, metavar="GLOBS", help="Keep their ops in fp32."),
        flag("--fp16-guard", is_flag=True, help="Lower only ops built inside an fp16_guard."),
        flag("--clamp-masks", is_flag=True, help="Shrink huge softmax masks to fit the dtype."),
    ),
    *gates(),
    *group(
        "Data (needs Paddle)",
        flag("--inputs", type=PATH, help="Feeds: an .npz, a folder of them, or file.py:function."),
        flag(
            "--tolerance",
            type=float,
            metavar="T",
            help="Keep ops in fp32 until error <= T. [1e-2; 1e-1 for bfloat16]",
        ),
        *agreement_flags("Keep ops in fp32 until this share of answers is the same."),
    ),
    *group(
        "Training",
        flag("--loss-scaling", type=Word(LOSS_SCALINGS), help="[dynamic for float16, else none]"),
        flag("--init-loss-scaling", metavar="F", help="The first loss scale. [65536]"),
        flag("--incr-every-n-steps", metavar="N", help="Good steps before it rises. [2000]"),
        flag("--decr-every-n-nan-or-inf", metavar="N", help="Overflows before it falls. [1]"),
        flag("--incr-ratio", metavar="F", help="The factor by which it rises. [2]"),
        flag("--decr-ratio", metavar="F", help="The factor by which it falls. [0.5]"),
        flag("--master-grad", is_flag=True, help="At O2, unscale and apply gradients in fp32."),
        flag("--learning-rate", metavar="F", help="Replace the saved learning rate."),
        flag(
            "--lr-schedule",
            metavar="SPEC",
            help="exponential:gamma=G,decay_steps=D; natural-exp or inverse-time likewise; "
            "noam:d_model=M,warmup_steps=W; piecewise:boundaries=B1/B2,values=V0/V1/V2; "
            "cosine:T_max=T; or polynomial:decay_steps=D. To warm up first, put "
            "warmup:warmup_steps=W+ before it.",
        ),
    ),
    *group(
        "Tables",
        flag("--hash-tables", multiple=True, metavar="GLOBS", help="Let them take any 64-bit key."),
        flag(
            "--table-optimizer",
            metavar="SPEC",
            help="For the sparse tables: sgd, adagrad or adam, as in adagrad:learning_rate=0.05.",
        ),
    ),
    *group(
        "Split",
        flag("--servers", metavar="N", help="Split between trainers and N parameter servers."),
        flag("--trainers", metavar="N", help="The number of trainers. [1]"),
        flag("--mode", type=Word(MODES), help="How updates are applied. [sync]"),
        flag("--k-steps", metavar="N", help="Steps between geo or federated merges. [800]"),
        flag("--trainer-memory", metavar="SIZE", help="What auto mode may count on. [8GiB]"),
        flag("--min-block-size", metavar="N", help="The fewest elements in a slice. [81920]"),
        flag("--cache-rows", metavar="N", help="Keep and update N table rows on each trainer."),
        flag("--cache-staleness", metavar="N", help="Steps between trainers' write-backs. [100]"),
        flag("--runtime", type=Word(RUNTIMES), help="Ray, or Paddle's own servers. [ray]"),
        flag("--endpoints", metavar="HOST:PORT,...", help="Fleet's servers. [loopback]"),
    ),
    *group(
        "With --mode federated",
        flag("--private", multiple=True, metavar="GLOBS", help="Parameters that clients keep."),
        flag("--remote-tables", multiple=True, metavar="GLOBS", help="Tables that servers keep."),
        flag("--clients-per-round", metavar="N", help="How many train in a round. [all]"),
    ),
    *group(
        "Stages and parties",
        flag("--heter", is_flag=True, help="With --servers, cut the trainer into stages."),
        flag("--stage-workers", metavar="N,N,...", help="Each stage's workers. [--trainers]"),
        flag("--party", multiple=True, metavar="NAME=FEEDS", help="A party, and its columns."),
        flag("--micro-batches", metavar="N", help="Pipeline a step in N parts. [1]"),
    ),
]
_COMMON = ("--output", "--startup", "--target", "--dtype", "--inputs", "--servers")


@click.command("convert", cls=GroupedCommand, params=_FLAGS, common=_COMMON)
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, type=PATH)
@common_options
def command(models: tuple[Path, ...], **flags: Any) -> None:
    """Rewrite a program, and write it with its weights and reports.

    MODEL is a program file, a folder or .tar that holds one, or a folder of such models.

    \b
    Examples:
      ampify convert det/inference.pdmodel --target cpu
      ampify convert det --target openvino --dtype bfloat16 --inputs feeds
      ampify convert main.pdmodel --startup startup.pdmodel
      ampify convert main.pdmodel --startup startup.pdmodel --servers 2 --trainers 2
    """
    result = core.convert(models, progress=terminal_progress(logs=True), **given(flags))
    output = result.output and str(result.output)
    if isinstance(result, core.FolderResult):
        tell(result, {"output": output, "companions": result.companions})
        show_conversions(result)
        finish_folder(result)
    warn(result.report["warnings"])
    if console.json:
        outcome = {"passed": result.passed, "failures": result.failures, "output": output}
        print_json({**outcome, **result.report})
    show_conversion(result)
    finish(result.failures)
