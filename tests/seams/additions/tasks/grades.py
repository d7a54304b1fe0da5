"""Ordered classes, in folders such as `grade 2`, where one grade off is good enough."""

from sslvit.tasks.classification import Classification


class Grades(Classification):
    name, metric, title = "grades", "near", "near enough"
    figures = ("near", "top1")

    @classmethod
    def claims(cls, source):
        return all(name.startswith("grade ") for name in source.classes)

    def measure(self, answers, labels, groups):
        figures = super().measure(answers, labels, groups)
        near = 100 * ((answers[:, 0] - labels).abs() <= 1).double()
        for i, name in enumerate(self.classes):
            figures["per_class"][name]["near"] = near[labels == i].mean().item()
        return figures | {"near": near.mean().item(), "near_interval": [0, 100]}
