import json
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw, ImageFont
from rapidocr import EngineType, RapidOCR

from ampify import core
from ampify.core.execution.deployed.openvino_cpu import load_openvino

from support.in_process import in_process  # noqa: F401
from support.paths import corpus_program
from support.text_programs import save_model

# It reads a red column of pixels as the first character, a blue one as the second, and a white
# one as CTC's blank. The colours come as blue, green and red, from -1 to 1.
COLOUR_READER = """
    x = feed([-1, 3, 32, -1])
    columns = mean(x, axis=[2], keepdim=False, as_shape=[-1, 3, -1])
    steps = transpose(columns, perm=[0, 2, 1], as_shape=[-1, -1, 3])
    w = weight([3, 4], [0., -9., 9., 0., 18., -9., -9., 0., 0., 9., -9., 0.])
    scores = matmul(steps, w)
    y = softmax(scores)
    fetch(y)
"""
CONFIG = """
PreProcess:
  transform_ops:
  - DecodeImage: {img_mode: BGR}
  - RecResizeImg: {image_shape: [3, 32, 100]}
PostProcess:
  character_dict: ['0', ~]
"""


def reader_with(files, folder, saved_as="pir"):
    save_model(COLOUR_READER, saved_as, folder)
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    return folder


def metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


@pytest.mark.parametrize(("target", "file"), [("onnx", "model.onnx"), ("openvino", "model.xml")])
def test_rapidocr_reads_with_the_dictionary_in_the_file(target, file, tmp_path):
    model = reader_with({"keys.txt": "红\n<\n"}, tmp_path / "rec")
    notes = core.convert(model, tmp_path / "out", target=target).report["notes"]
    assert "in RapidOCR, set Rec.rec_img_shape to [3, 32, 320]" in notes
    picture = Image.new("RGB", (320, 32), "white")
    for place, colour in enumerate(["red", "blue", "red", "red"]):
        picture.paste(colour, (40 * place, 0, 40 * place + 20, 32))
    load_openvino()  # with its telemetry off
    settings = {
        "Rec.model_path": str(tmp_path / "out" / file),
        "Rec.engine_type": EngineType.ONNXRUNTIME if target == "onnx" else EngineType.OPENVINO,
        "Rec.rec_img_shape": [3, 32, 320],
    }
    assert RapidOCR(params=settings)(picture, use_det=False, use_cls=False).txts == ("红<红红",)


@pytest.mark.parametrize(
    ("files", "characters", "shape"),
    [
        ({"dict.txt": "\ufeffa\r\nb\r\n\r\n", "labels.txt": "cat\ndog"}, "a\nb", [3, 32, 320]),
        ({"dict.txt": "a\nb\n \n"}, "a\nb\n ", [3, 32, 320]),
        ({"inference.yml": CONFIG, "dict.txt": "a\nb"}, "0\n~", [3, 32, 100]),
        ({"dict.txt": "a\nb\nc\nd\ne"}, None, [3, 32, 320]),
    ],
    ids=["from Windows", "with its space", "the config first", "another model's"],
)
def test_the_dictionary_is_the_one_that_fits(files, characters, shape, tmp_path):
    core.convert(reader_with(files, tmp_path / "rec", "desc"), tmp_path / "out", target="onnx")
    found = metadata(tmp_path / "out" / "model.onnx")
    assert (found.get("character"), json.loads(found["image_shape"])) == (characters, shape)


def test_of_two_dictionaries_that_fit_neither_is_guessed(tmp_path):
    model = reader_with({"en.txt": "a\nb", "ru.txt": "я\nю"}, tmp_path / "rec")
    warnings = core.convert(model, tmp_path / "out", target="onnx").report["warnings"]
    assert any("en.txt and ru.txt" in warning for warning in warnings)
    assert "character" not in metadata(tmp_path / "out" / "model.onnx")


@pytest.mark.slow
def test_rapidocr_reads_a_page_with_paddleocrs_own_models(tmp_path):
    models = tmp_path / "models"
    names = {"det": "ocr_v3_det", "cls": "ocr_v2_cls", "rec": "ocr_v2_rec_en_crnn"}
    for role, name in names.items():
        shutil.copytree(corpus_program(name).parent, models / role, copy_function=shutil.copyfile)
    # As PaddleOCR's en_dict.txt orders them.
    characters = map(chr, [*range(48, 127), *range(33, 48), 32])
    (models / "en_dict.txt").write_text("\n".join(characters))
    lines = ["Invoice number 2041", "Total amount due", "Thank you"]
    page = Image.new("RGB", (640, 320), "white")
    for number, line in enumerate(lines):
        ImageDraw.Draw(page).text((40, 40 + 80 * number), line, "black", ImageFont.load_default(36))

    def read(level):
        out = core.convert(models, tmp_path / level, target="onnx", level=level).output
        settings = {f"{role.title()}.model_path": str(out / role / "model.onnx") for role in names}
        settings["Rec.rec_img_shape"] = json.loads(metadata(out / "rec/model.onnx")["image_shape"])
        return RapidOCR(params=settings)(np.array(page)).txts

    texts = read("O1")
    assert texts == read("O0")
    # This old recogniser drops some spaces, in float32 too.
    assert [text.replace(" ", "") for text in texts] == [line.replace(" ", "") for line in lines]
