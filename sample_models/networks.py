"""The samples' networks. Parameters are named, so that both formats use the same names."""

import paddle
import paddle.nn.functional as F
import synthetic
from paddle import ParamAttr, Tensor, nn


def linear(name: str, inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, ParamAttr(f"{name}.weight"), ParamAttr(f"{name}.bias"))


def embedding(name: str, rows: int, width: int, sparse: bool = False) -> nn.Embedding:
    return nn.Embedding(rows, width, sparse=sparse, weight_attr=ParamAttr(f"{name}.weight"))


def layer_norm(name: str, width: int) -> nn.LayerNorm:
    return nn.LayerNorm(
        width, weight_attr=ParamAttr(f"{name}.scale"), bias_attr=ParamAttr(f"{name}.bias")
    )


def conv_norm(name: str, inputs: int, outputs: int) -> nn.Sequential:
    weight = ParamAttr(f"{name}.weight")
    return nn.Sequential(
        nn.Conv2D(inputs, outputs, 3, padding=1, weight_attr=weight, bias_attr=False),
        nn.BatchNorm(
            outputs,
            param_attr=ParamAttr(f"{name}_norm.scale"),
            bias_attr=ParamAttr(f"{name}_norm.bias"),
            moving_mean_name=f"{name}_norm.mean",
            moving_variance_name=f"{name}_norm.variance",
        ),
    )


class ClickModel(nn.Layer):
    """An embedding and dense features under three fully connected layers; gives a logit."""

    def __init__(self, sparse: bool = True, head: str = "", width: int = 8) -> None:
        super().__init__()
        self.joined_width = synthetic.SLOTS * width
        self.embedding = embedding("embedding", synthetic.TABLE_ROWS, width, sparse)
        self.fc1 = linear("fc1", self.joined_width + synthetic.DENSE_WIDTH, 32)
        self.fc2 = linear(f"{head}fc2", 32, 16)
        self.fc3 = linear(f"{head}fc3", 16, 1)

    def look_up(self, ids: Tensor) -> Tensor:
        return self.embedding(ids)

    def forward(self, ids: Tensor, dense: Tensor) -> Tensor:
        rows = self.look_up(ids).reshape([-1, self.joined_width])
        hidden = F.relu(self.fc1(paddle.concat([rows, dense], axis=1)))
        return self.fc3(F.relu(self.fc2(hidden)))


class AdModel(nn.Layer):
    """A table for each slot, and dense features, under two layers; gives a probability."""

    def __init__(self, width: int = 4) -> None:
        super().__init__()
        tables = [embedding(slot, rows, width, True) for slot, rows in synthetic.AD_IDS.items()]
        self.tables = nn.LayerList(tables)
        self.fc1 = linear("fc1", len(tables) * width + synthetic.AD_DENSE_WIDTH, 32)
        self.fc2 = linear("fc2", 32, 1)

    def forward(self, ids: list[Tensor], dense: Tensor) -> Tensor:
        rows = [table(own).flatten(1) for table, own in zip(self.tables, ids, strict=True)]
        hidden = F.relu(self.fc1(paddle.concat([*rows, dense], axis=1)))
        return F.sigmoid(self.fc2(F.dropout(hidden, 0.1)))


class Classifier(nn.Layer):
    fc: nn.Linear

    def classify(self, features: Tensor) -> Tensor:
        """Logits while training, probabilities once exported."""
        return self.fc(features) if self.training else F.softmax(self.fc(features))


class ConvNet(Classifier):
    """Three convolutions with batch norm, one of them residual."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = conv_norm("conv1", 1, 8)
        self.conv2 = conv_norm("conv2", 8, 8)
        self.conv3 = conv_norm("conv3", 8, 16)
        self.fc = linear("fc", 16, synthetic.IMAGE_CLASSES)

    def forward(self, image: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv1(image)), 2)
        x = F.relu(x + self.conv2(x))
        x = F.adaptive_avg_pool2d(F.relu(self.conv3(x)), 1)
        return self.classify(x.flatten(1))


class Encoder(Classifier):
    """One transformer layer with masked attention, averaged over real tokens."""

    def __init__(self, dropout: float = 0.0, width: int = 32, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.head_width = heads, width // heads
        self.embedding = embedding("embedding", synthetic.VOCABULARY, width)
        self.query = linear("query", width, width)
        self.key = linear("key", width, width)
        self.value = linear("value", width, width)
        self.attended = linear("attended", width, width)
        self.norm1 = layer_norm("norm1", width)
        self.expand = linear("expand", width, 2 * width)
        self.contract = linear("contract", 2 * width, width)
        self.norm2 = layer_norm("norm2", width)
        self.fc = linear("fc", width, synthetic.SEQUENCE_CLASSES)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    def by_head(self, x: Tensor) -> Tensor:
        return x.reshape([0, 0, self.heads, self.head_width]).transpose([0, 2, 1, 3])

    def attend(self, x: Tensor, mask: Tensor) -> Tensor:
        query = self.by_head(self.query(x)) * self.head_width**-0.5
        scores = paddle.matmul(query, self.by_head(self.key(x)), transpose_y=True)
        weights = F.softmax(scores + (1.0 - mask.unsqueeze([1, 2])) * -1e9)
        mixed = paddle.matmul(weights, self.by_head(self.value(x)))
        return self.attended(mixed.transpose([0, 2, 1, 3]).flatten(2))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        x = self.embedding(tokens)
        x = self.norm1(x + self.dropout(self.attend(x, mask)))
        x = self.norm2(x + self.dropout(self.contract(F.gelu(self.expand(x)))))
        return self.classify((x * mask.unsqueeze(2)).sum(1) / mask.sum(1, keepdim=True))


class Recurrent(Classifier):
    """A recurrent cell that reads even and odd steps through different weights."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.width = width
        self.even = linear("even", synthetic.SERIES_WIDTH, width)
        self.odd = linear("odd", synthetic.SERIES_WIDTH, width)
        self.cell = linear("cell", width, width)
        self.fc = linear("fc", width, synthetic.SERIES_WIDTH)

    def forward(self, series: Tensor) -> Tensor:
        # Both conditions are tensors, so the export keeps the loop and the branch.
        shape = paddle.shape(series)
        state = paddle.zeros([shape[0], self.width])
        step = paddle.zeros([1], "int32")
        while step < shape[1]:
            x = paddle.gather(series, step, axis=1).reshape([-1, synthetic.SERIES_WIDTH])
            read = self.even(x) if step % 2 == 0 else self.odd(x)
            state = paddle.tanh(read + self.cell(state))
            step = step + 1
        return self.classify(state)
