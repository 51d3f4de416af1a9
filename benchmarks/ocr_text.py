"""How many lines paddleocr reads the same after `convert --target cpu`.

    python benchmarks/ocr_text.py PYTHON MODELS PHOTOS [KEYWORD=VALUE ...]

PYTHON has paddleocr 2 or 3, which is not among ampify's extras. MODELS holds det/, rec/ and, for
paddleocr 2, cls/. `inputs=DIR` goes to convert, and the other keywords to PaddleOCR().
"""

import ast
import contextlib
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

CONFIDENT = 0.9


def read(models, photos, keywords):
    """Runs in PYTHON. Each photo's lines, as text and score."""
    import paddleocr

    if paddleocr.__version__.startswith("2."):
        folders = {f"{name}_model_dir": f"{models}/{name}" for name in ("det", "cls", "rec")}
        ocr = paddleocr.PaddleOCR(**folders, use_angle_cls=True, show_log=False, **keywords)
        return [[line[1] for line in ocr.ocr(photo)[0] or []] for photo in photos]
    ocr = paddleocr.PaddleOCR(
        text_detection_model_dir=f"{models}/det",
        text_recognition_model_dir=f"{models}/rec",
        use_doc_orientation_classify=False,
        use_doc_unwarping=False,
        use_textline_orientation=False,
        **keywords,
    )
    pages = (ocr.predict(photo)[0] for photo in photos)
    return [list(zip(page["rec_texts"], page["rec_scores"], strict=True)) for page in pages]


def read_in(python, models, arguments):
    with tempfile.NamedTemporaryFile() as result:
        command = [python, __file__, "--read", result.name, models, *arguments]
        subprocess.run(command, check=True, stdout=sys.stderr)
        return json.load(result)


def same_lines(original, converted, least_score):
    same = total = 0
    for before, after in zip(original, converted, strict=True):
        wanted = Counter(text for text, score in before if score >= least_score)
        same += (wanted & Counter(text for text, _ in after)).total()
        total += wanted.total()
    return f"{same} of {total}"


def literal(text):
    with contextlib.suppress(ValueError, SyntaxError):
        if not isinstance(value := ast.literal_eval(text), tuple):
            return value
    return text


def main(python, models, *arguments):
    from ampify import core

    inputs = dict(pair.split("=", 1) for pair in arguments[1:]).get("inputs")
    arguments = [word for word in arguments if not word.startswith("inputs=")]
    with tempfile.TemporaryDirectory() as folder:
        result = core.convert(models, Path(folder, "cpu"), target="cpu", inputs=inputs)
        assert result.passed, result.failures
        original, converted = (read_in(python, m, arguments) for m in (models, result.output))
    print(f"{len(original)} photos; the same lines: {same_lines(original, converted, 0)}")
    print(f"of those that scored {CONFIDENT} or more: {same_lines(original, converted, CONFIDENT)}")


if __name__ == "__main__":
    if sys.argv[1] == "--read":
        result, models, photos, *pairs = sys.argv[2:]
        keywords = {key: literal(text) for key, text in (pair.split("=", 1) for pair in pairs)}
        lines = read(models, sorted(map(str, Path(photos).iterdir())), keywords)
        Path(result).write_text(json.dumps(lines, default=float))
    else:
        main(*sys.argv[1:])
