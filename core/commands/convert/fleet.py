"""`convert --runtime fleet`: a split for Paddle's own parameter servers."""

from dataclasses import asdict, replace

from ...analysis.anatomy import analyse
from ...ir.model import Program
from ...options import ConvertOptions
from ...partition.cluster import CLUSTER_NAME, TRAINER
from ...partition.fleet.folder import main_file, startup_file
from ...partition.fleet.layout import layout_document
from ...partition.fleet.section import split_section
from ...partition.fleet.splitter import split_for_fleet
from ...partition.fleet.table_config import CONFIG_NAME, table_config
from ...partition.fleet.updates import refusal
from ...report.document import json_text
from .job import Job
from .preparation import checked_startup, refuse_inputs, required_startup, unsplit_checkpoint_notes
from .rewrite import Rewrite


def convert_fleet(job: Job) -> Rewrite:
    if len(job.mains) > 1:
        raise refusal("serve several main programs", "each push must cover a whole dense table")
    startup_path, started = required_startup(job)
    refuse_inputs(job)
    checked_startup(job, job.path)
    anatomy = analyse(job.main)
    assert anatomy is not None
    split = split_for_fleet(job.main, started, anatomy, job.options)
    programs: dict[str, Program] = {}
    origins = {main_file(TRAINER): job.path}
    for role, (main, startup) in split.roles.items():
        programs |= {main_file(role): main, startup_file(role): startup}
        origins[startup_file(role)] = startup_path
    files = {
        CLUSTER_NAME: json_text(layout_document(split.layout)),
        CONFIG_NAME: table_config(split.layout),
    }
    warnings = split.warnings
    if job.options.min_block_size != ConvertOptions().min_block_size:
        warnings.append(
            "--min-block-size: ignored, since Paddle cuts dense tables into equal parts"
        )
    return Rewrite(
        programs,
        reasons={},
        options=replace(job.options, mode=split.layout.mode),
        trains=True,
        origins=origins,
        files={name: text.encode() for name, text in files.items()},
        sections={"split": split_section(split.layout, job.main, asdict(split.estimate))},
        notes=unsplit_checkpoint_notes(job),
        warnings=warnings,
    )
