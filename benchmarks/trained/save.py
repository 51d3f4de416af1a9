"""Saves the ports with their published weights and tokenised sentences, in this Paddle's format.

python benchmarks/trained/save.py FOLDER NAME...

FOLDER/NAME gets model/, and the feeds in calibration/ and held_out/, which share no sentence.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
import ports
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer, Padding, Tokenizer

Feeds = dict[str, np.ndarray]
Run = Callable[[Feeds], np.ndarray]

# Written by a language model for this benchmark. Every four make a passage.
SENTENCES = Path(__file__).with_name("sentences.txt").read_text("utf-8").splitlines()
PASSAGES = [SENTENCES[start : start + 4] for start in range(0, len(SENTENCES), 4)]
T5_TASKS = ("summarize: ", "Paraphrase this: ", "Correct the grammar: ", "Repeat this sentence: ")


def padded(tokenizer: CompiledTokenizer, texts: list[str]) -> Feeds:
    batch = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([text.ids for text in batch]),
        "attention_mask": np.array([text.attention_mask for text in batch]),
    }


def joined(tokenizer: CompiledTokenizer, texts: list[str]) -> Feeds:
    return {"input_ids": np.array([tokenizer.encode(" ".join(texts)).ids])}


def prompted(tokenizer: CompiledTokenizer, texts: list[str]) -> Feeds:
    """Each sentence is a task's input, and its first words are the answer so far."""
    answers = np.pad(padded(tokenizer, texts)["input_ids"][:, :7], [(0, 0), (1, 0)])
    prompts = [task + text for task, text in zip(T5_TASKS, texts, strict=True)]
    return padded(tokenizer, prompts) | {"decoder_input_ids": answers}


def greedy(run: Run, feeds: Feeds, growing: str, steps: int) -> list[int]:
    for _ in range(steps):
        feeds[growing] = np.hstack([feeds[growing], run(feeds)[:, -1:].argmax(-1)])
    return feeds[growing][0, -steps:].tolist()


def finds_the_paraphrase(tokenizer: CompiledTokenizer, run: Run) -> tuple[bool, str]:
    texts = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
    first, alike, unlike = run(padded(tokenizer, texts))
    near, far = first @ alike, first @ unlike
    return near > 0.6 and far < 0.2, f"cosine {near:.4f} to a paraphrase, {far:.4f} to another"


def continues_a_list(tokenizer: CompiledTokenizer, run: Run) -> tuple[bool, str]:
    feeds = joined(tokenizer, ["January, February, March, April,"])
    text = tokenizer.decode(greedy(run, feeds, "input_ids", 5))
    return text == " May, June, July", repr(text)


def follows_an_instruction(tokenizer: CompiledTokenizer, run: Run) -> tuple[bool, str]:
    feeds = padded(tokenizer, ["A step by step recipe to make bolognese pasta:"])
    feeds["decoder_input_ids"] = np.zeros((1, 1), "int64")
    text = tokenizer.decode(greedy(run, feeds, "decoder_input_ids", 12))
    return text.startswith("Pour a cup of bolognese"), repr(text)


@dataclass(frozen=True)
class Port:
    repository: str
    network: Callable[[ports.Checkpoint], tuple[list[paddle.Tensor], paddle.Tensor]]
    feeds: Callable[[CompiledTokenizer, list[str]], Feeds]
    # Whether the port behaves as the trained model does, and what it answered.
    check: Callable[[CompiledTokenizer, Run], tuple[bool, str]]


PORTS = {
    "minilm": Port(
        "sentence-transformers/all-MiniLM-L6-v2", ports.minilm, padded, finds_the_paraphrase
    ),
    "distilgpt2": Port("distilbert/distilgpt2", ports.distilgpt2, joined, continues_a_list),
    "flan_t5": Port("google/flan-t5-small", ports.flan_t5, prompted, follows_an_instruction),
}


def save(port: Port, folder: Path) -> None:
    published = Tokenizer.from_file(hf_hub_download(port.repository, "tokenizer.json"))
    published.padding = Padding()
    tokenizer = published.compile()
    weights = ports.Checkpoint(load_file(hf_hub_download(port.repository, "model.safetensors")))
    for number, passage in enumerate(PASSAGES):
        part = folder / ("calibration" if number < len(PASSAGES) // 2 else "held_out")
        part.mkdir(parents=True, exist_ok=True)
        np.savez(part / f"{number:02}.npz", **port.feeds(tokenizer, passage))

    program, scope, place = paddle.static.Program(), paddle.static.Scope(), paddle.CPUPlace()
    with paddle.static.program_guard(program, paddle.static.Program()):
        feeds, output = port.network(weights)
    with paddle.static.scope_guard(scope):
        for name, array in weights.used.items():
            scope.var(name).get_tensor().set(array, place)
        executor = paddle.static.Executor(place)
        behaves, answer = port.check(tokenizer, lambda f: executor.run(program, f, [output])[0])
        if not behaves:
            sys.exit(f"the port of {port.repository} is wrong: it answers {answer}")
        print(f"{port.repository} answers {answer}", flush=True)
        prefix = str(folder / "model" / "inference")
        paddle.static.save_inference_model(prefix, feeds, [output], executor, program=program)


if __name__ == "__main__":
    paddle.enable_static()
    for name in sys.argv[2:]:
        save(PORTS[name], Path(sys.argv[1]) / name)
