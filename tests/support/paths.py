"""Where the tests find models."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT / "sample_models"
TRAINING_FIXTURES = ROOT / "tests" / "fixtures" / "training"
STORED = ROOT / "tests" / "fixtures" / "stored"
CORPUS = Path(os.environ.get("AMPIFY_CORPUS", ROOT.parent / "shared" / "corpus"))

FORMATS = ("desc", "pir")
SUFFIX = {"desc": ".pdmodel", "pir": ".json"}

_MANIFEST = CORPUS / "manifest.json"
MANIFEST = {m["name"]: m for m in json.loads(_MANIFEST.read_text())} if _MANIFEST.exists() else {}
CORPUS_INFERENCE = [name for name in MANIFEST if not name.startswith("train_")]

needs_corpus = pytest.mark.skipif(not MANIFEST, reason="no corpus: set AMPIFY_CORPUS")


def corpus_program(name):
    if name not in MANIFEST:
        pytest.skip("no corpus: set AMPIFY_CORPUS")
    return CORPUS / name / MANIFEST[name]["program"]


def training_folder(name):
    return SAMPLES / name if (SAMPLES / name).exists() else TRAINING_FIXTURES / name


def training_programs(name, format):
    """The main and startup files of a training sample or fixture."""
    folder = training_folder(name) / format
    return folder / f"main{SUFFIX[format]}", folder / f"startup{SUFFIX[format]}"


def training_file(name, file):
    """A fixture's own data.npz or init.npz, or else the CTR sample's."""
    own = training_folder(name) / file
    return own if own.exists() else SAMPLES / "ctr" / file
