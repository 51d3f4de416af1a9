"""A click model for the ads sample's slot files, in PaddleRec's layout."""

import paddle
from paddle import nn

SLOTS = ("user", "ad", "site")


class StaticModel:
    def __init__(self, config):
        self.config = config

    def create_feeds(self, is_infer=False):
        label = paddle.static.data("label", [None, 1], "int64")
        ids = [paddle.static.data(f"{slot}_id", [None, 1], "int64") for slot in SLOTS]
        return [label, *ids, paddle.static.data("dense_input", [None, 3], "float32")]

    def net(self, feeds, is_infer=False):
        label, *ids, dense = feeds
        width = self.config.get("hyper_parameters.width")
        features = [dense]
        for slot, own in zip(SLOTS, ids, strict=True):
            height = self.config.get(f"hyper_parameters.tables.{slot}")
            table = nn.Embedding(height, width, sparse=True, weight_attr=f"{slot}.weight")
            features.append(table(own).reshape([-1, width]))
        layers = nn.Sequential(nn.Linear(3 + 3 * width, 16), nn.ReLU(), nn.Linear(16, 1))
        score = nn.functional.sigmoid(layers(paddle.concat(features, axis=1)))
        scores = paddle.concat([1 - score, score], axis=1)
        auc, _, (_, _, _, _) = paddle.static.auc(scores, label, slide_steps=0)
        self.cost = nn.functional.log_loss(score, label.astype("float32")).mean()
        return {"cost": self.cost, "auc": auc}

    def create_optimizer(self, strategy=None):
        rate = paddle.optimizer.lr.ExponentialDecay(
            self.config.get("hyper_parameters.optimizer.learning_rate"),
            self.config.get("hyper_parameters.optimizer.decay"),
        )
        paddle.optimizer.Adam(rate, lazy_mode=True).minimize(self.cost)
