"""Pairs each original model with its conversion, in folders of several and in archives."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from ...errors import InputError
from ..model_folders import FolderResult, R, find_models, opened

# Takes the original, the conversion, and the model's name if it is one of several.
VerifyOne = Callable[[Path, Path, str | None], R]


def verify_each(
    original: Path, converted: Path, verify: VerifyOne[R], own_flags: Mapping[str, object]
) -> R | FolderResult[R]:
    """`own_flags` are those that name one model's files."""
    with opened(original) as old, opened(converted) as new:
        originals = find_models(old, originals=True)
        if originals is None:
            return verify(old, new, None)
        originals.refuse(own_flags)
        conversions = find_models(new)
        if conversions is None:
            state = "does not" if os.path.lexists(new) else "does not exist"
            cause = f"{original} holds several models, and {converted} {state}."
            raise InputError(cause, "Give the folder that convert wrote, or one model of each.")
        for name in sorted(conversions.models.keys() - originals.models.keys()):
            originals.warnings.append(f"{name} was not verified, since {original} lacks it")

        def verify_named(name: str, model: Path) -> R:
            if name not in conversions.models:
                raise InputError(f"{converted} lacks this model.", "Convert the folder again.")
            with opened(conversions.models[name]) as conversion:
                return verify(model, conversion, name)

        return originals.each(verify_named)
