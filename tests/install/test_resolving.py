"""Every extra has wheels that fit together, wherever the README says that Paddle has one."""

from pathlib import Path

import pytest

from support.environments import uv

_EXTRAS = ("paddle", "data", "ray", "parties", "openvino", "onnx", "tensorboard")


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13"])
@pytest.mark.parametrize("platform", ["x86_64-manylinux_2_36", "x86_64-pc-windows-msvc"])
def test_all_extras_resolve_together(clone, python, platform):
    uv(
        *("pip", "compile", clone / "pyproject.toml", "--only-binary", ":all:", "-o", "pins.txt"),
        *("--python-version", python, "--python-platform", platform),
        *(f"--extra={extra}" for extra in _EXTRAS),
    )
    assert "paddlepaddle==" in Path("pins.txt").read_text()
