"""Several tags for an image, in class names such as `ant+bee`."""

import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score

from sslvit.tasks.base import Task


class Tags(Task):
    name, metric, title = "tags", "map", "mAP"
    figures = ("map",)

    def __init__(self, classes):
        super().__init__(classes)
        tags = [name.split("+") for name in classes]
        self.outputs = sorted({tag for own in tags for tag in own})
        self.table = torch.tensor([[tag in own for tag in self.outputs] for own in tags])

    @classmethod
    def claims(cls, source):
        return any("+" in name for name in source.classes)

    def to_outputs(self, weights):
        return weights @ self.table.to(weights)

    def loss(self, logits, targets):
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(logits)

    def probabilities(self, logits):
        return logits.sigmoid()

    def hits(self, answers, labels):
        return self.table[labels, answers.argmax(dim=1)]

    def measure(self, answers, labels):
        return {
            "map": 100 * average_precision_score(self.table[labels], answers),
            "map_interval": [0, 100],
        }
