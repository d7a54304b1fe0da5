"""Folders such as `grade 2` as a regression, whose error is better when it is lower."""

from dataclasses import replace

import numpy as np
import torch.nn.functional as F

from sslvit.tasks.base import Task
from sslvit.tasks.score import Metric, Score
from sslvit.tasks.significance import GroupErrors, group_sums, grouped_margin


class Grades(Task):
    name, metrics = "grades", (Metric("mse", "squared error", False, (0, np.inf)),)

    @classmethod
    def claims(cls, targets):
        return all(name.startswith("grade ") for name in targets.names)

    @classmethod
    def of(cls, train, val=None):
        return cls(["grade"])

    def encode(self, targets):
        grades = np.float32([name.split()[1] for name in targets.names])[targets.values, None]
        return replace(targets, kind="numbers", names=self.outputs, values=grades)

    def loss(self, logits, targets):
        return F.mse_loss(logits.float(), targets)

    def loss_and_gradient(self, logits, labels):
        error = logits - labels[:, None]
        return error.square().sum(dim=2), 2 * error

    def measure(self, predictions, labels, groups):
        errors = (predictions - labels).square()[:, 0].double().numpy()
        mean, margin = errors.mean(), grouped_margin((errors - errors.mean()) / len(errors), groups)
        interval, chance = [mean - margin, mean + margin], self.chance(predictions, labels)
        return Score(self.metrics, {"mse": mean}, {"mse": interval}, chance=chance)

    def group_errors(self, predictions, labels, groups):
        errors = (predictions - labels).square()[:, 0].double().numpy()
        return GroupErrors(errors.mean(), group_sums(errors, groups).tolist())

    def chance(self, predictions, labels):
        return float(labels.var(correction=0))

    def decode(self, row):
        return (f"{row[0]:.4f}", 1.0) if row else ("", 0.0)
