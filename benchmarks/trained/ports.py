"""Three published transformers as Paddle static graphs, under their checkpoints' own names."""

import math
from dataclasses import dataclass, field

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

FLOAT32_MIN = float(np.finfo("float32").min)


@dataclass
class Checkpoint:
    """Declares a parameter for each published array that a network asks for."""

    arrays: dict[str, np.ndarray]
    used: dict[str, np.ndarray] = field(default_factory=dict)

    def parameter(self, name: str, transposed: bool = False) -> Tensor:
        array = self.used[name] = self.arrays[name].T.copy() if transposed else self.arrays[name]
        unset = paddle.nn.initializer.Constant(0.0)
        attr = paddle.ParamAttr(name=name, initializer=unset)
        return paddle.static.create_parameter(array.shape, "float32", attr=attr)

    def linear(self, x: Tensor, name: str, transposed: bool = True) -> Tensor:
        """A checkpoint from PyTorch holds a linear layer's weight as [out, in]."""
        y = paddle.matmul(x, self.parameter(f"{name}.weight", transposed))
        return y + self.parameter(f"{name}.bias") if f"{name}.bias" in self.arrays else y

    def layer_norm(self, x: Tensor, name: str, epsilon: float) -> Tensor:
        scale, bias = self.parameter(f"{name}.weight"), self.parameter(f"{name}.bias")
        return F.layer_norm(x, scale.shape, scale, bias, epsilon)

    def rms_norm(self, x: Tensor, name: str) -> Tensor:
        variance = paddle.mean(paddle.pow(x, 2), axis=-1, keepdim=True)
        return self.parameter(f"{name}.weight") * (x * paddle.rsqrt(variance + 1e-6))

    def embed(self, ids: Tensor, name: str) -> Tensor:
        return F.embedding(ids, self.parameter(f"{name}.weight"))


def _tokens(name: str) -> Tensor:
    return paddle.static.data(name, [-1, -1], "int64")


def _positions(ids: Tensor) -> Tensor:
    return paddle.arange(0, paddle.shape(ids)[1], dtype="int64")


def _padding_mask(mask: Tensor) -> Tensor:
    return (1.0 - mask.astype("float32").unsqueeze([1, 2])) * FLOAT32_MIN


def _causal_mask(ids: Tensor) -> Tensor:
    at = _positions(ids)
    return (at.unsqueeze(0) > at.unsqueeze(1)).astype("float32") * -1e9


def _attention(qkv: list[Tensor], heads: int, bias: Tensor, scaled: bool = True) -> Tensor:
    width = qkv[0].shape[-1]
    q, k, v = (t.reshape([0, 0, heads, width // heads]).transpose([0, 2, 1, 3]) for t in qkv)
    scores = paddle.matmul(q, k, transpose_y=True)
    if scaled:
        scores = scores * (width // heads) ** -0.5
    mixed = paddle.matmul(F.softmax(scores + bias), v)
    return mixed.transpose([0, 2, 1, 3]).reshape([0, 0, width])


def minilm(weights: Checkpoint) -> tuple[list[Tensor], Tensor]:
    """A unit vector for each sentence."""
    ids, mask = _tokens("input_ids"), _tokens("attention_mask")
    x = weights.embed(ids, "embeddings.word_embeddings")
    x += weights.embed(_positions(ids), "embeddings.position_embeddings")
    x += weights.embed(paddle.zeros_like(ids), "embeddings.token_type_embeddings")
    x = weights.layer_norm(x, "embeddings.LayerNorm", 1e-12)
    bias = _padding_mask(mask)
    for layer in (f"encoder.layer.{n}" for n in range(6)):
        qkv = [weights.linear(x, f"{layer}.attention.self.{p}") for p in ("query", "key", "value")]
        x += weights.linear(_attention(qkv, 12, bias), f"{layer}.attention.output.dense")
        x = weights.layer_norm(x, f"{layer}.attention.output.LayerNorm", 1e-12)
        hidden = F.gelu(weights.linear(x, f"{layer}.intermediate.dense"))
        x += weights.linear(hidden, f"{layer}.output.dense")
        x = weights.layer_norm(x, f"{layer}.output.LayerNorm", 1e-12)
    counted = mask.astype("float32").unsqueeze(2)
    return [ids, mask], F.normalize((x * counted).sum(1) / counted.sum(1).clip(min=1e-9))


def distilgpt2(weights: Checkpoint) -> tuple[list[Tensor], Tensor]:
    """The next token's logits, at every position."""
    ids = _tokens("input_ids")
    table = weights.parameter("transformer.wte.weight")
    x = F.embedding(ids, table) + weights.embed(_positions(ids), "transformer.wpe")
    bias = _causal_mask(ids)
    for layer in (f"transformer.h.{n}" for n in range(6)):
        normed = weights.layer_norm(x, f"{layer}.ln_1", 1e-5)
        qkv = weights.linear(normed, f"{layer}.attn.c_attn", transposed=False).split(3, axis=2)
        x += weights.linear(_attention(qkv, 12, bias), f"{layer}.attn.c_proj", transposed=False)
        normed = weights.layer_norm(x, f"{layer}.ln_2", 1e-5)
        hidden = weights.linear(normed, f"{layer}.mlp.c_fc", transposed=False)
        hidden = F.gelu(hidden, approximate=True)
        x += weights.linear(hidden, f"{layer}.mlp.c_proj", transposed=False)
    x = weights.layer_norm(x, "transformer.ln_f", 1e-5)
    return [ids], paddle.matmul(x, table, transpose_y=True)


def flan_t5(weights: Checkpoint) -> tuple[list[Tensor], Tensor]:
    """The next token's logits, at every position of the decoder."""
    ids, mask = _tokens("input_ids"), _tokens("attention_mask")
    answer = _tokens("decoder_input_ids")
    table, padding = weights.parameter("shared.weight"), _padding_mask(mask)

    x, bias = F.embedding(ids, table), _t5_position_bias(weights, ids, "encoder") + padding
    for layer in (f"encoder.block.{n}.layer" for n in range(8)):
        x += _t5_attention(weights, x, f"{layer}.0", bias)
        x += _t5_feed_forward(weights, x, f"{layer}.1")
    memory = weights.rms_norm(x, "encoder.final_layer_norm")

    x = F.embedding(answer, table)
    bias = _t5_position_bias(weights, answer, "decoder") + _causal_mask(answer)
    for layer in (f"decoder.block.{n}.layer" for n in range(8)):
        x += _t5_attention(weights, x, f"{layer}.0", bias)
        x += _t5_attention(weights, x, f"{layer}.1", padding, memory)
        x += _t5_feed_forward(weights, x, f"{layer}.2")
    x = weights.rms_norm(x, "decoder.final_layer_norm")
    return [ids, mask, answer], weights.linear(x, "lm_head")


def _t5_attention(
    weights: Checkpoint, x: Tensor, layer: str, bias: Tensor, memory: Tensor | None = None
) -> Tensor:
    x = weights.rms_norm(x, f"{layer}.layer_norm")
    name, source = ("SelfAttention", x) if memory is None else ("EncDecAttention", memory)
    reads = {"q": x, "k": source, "v": source}
    qkv = [weights.linear(read, f"{layer}.{name}.{part}") for part, read in reads.items()]
    return weights.linear(_attention(qkv, 6, bias, scaled=False), f"{layer}.{name}.o")


def _t5_feed_forward(weights: Checkpoint, x: Tensor, layer: str) -> Tensor:
    x, name = weights.rms_norm(x, f"{layer}.layer_norm"), f"{layer}.DenseReluDense"
    gate = F.gelu(weights.linear(x, f"{name}.wi_0"), approximate=True)
    return weights.linear(gate * weights.linear(x, f"{name}.wi_1"), f"{name}.wo")


def _t5_position_bias(weights: Checkpoint, ids: Tensor, stack: str) -> Tensor:
    """Near distances have a bucket each, and those up to 128 share the rest logarithmically."""
    at = _positions(ids)
    ahead = at.unsqueeze(0) - at.unsqueeze(1)
    if stack == "encoder":
        buckets, first, distance = 16, (ahead > 0).astype("int64") * 16, ahead.abs()
    else:
        buckets, first, distance = 32, 0, paddle.maximum(-ahead, paddle.zeros_like(ahead))
    near = buckets // 2
    share = paddle.log(distance.astype("float32").clip(min=1) / near) / math.log(128 / near)
    far = (near + (share * near).astype("int64")).clip(max=buckets - 1)
    bucket = paddle.where(distance < near, distance, far) + first
    name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
    return weights.embed(bucket, name).transpose([2, 0, 1]).unsqueeze(0)
