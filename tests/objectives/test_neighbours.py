import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.neighbors import kneighbors_graph

import sslvit
from objectives.test_learning import stripes
from sslvit.features import graph
from sslvit.objectives.neighbours import Bank, Neighbours, NeighboursConfig
from sslvit.runtime.schedules import Step
from support import batch_of, build, metrics, tiny


def clusters(classes, width, spread, seed):
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(int(classes.max()) + 1, width, generator=generator)
    return centres[classes] + spread * torch.randn(len(classes), width, generator=generator)


def purity(features, classes):
    rows, columns = graph.link(features).nonzero()
    return float((classes[rows] == classes[columns]).float().mean())


def test_links_are_scikit_learns_neighbours_by_their_cosine_cubed():
    features = torch.rand(300, 8, generator=torch.manual_seed(0))
    theirs = kneighbors_graph(features, 6, mode="distance", metric="cosine")
    theirs.data = (1 - theirs.data) ** 3
    np.testing.assert_allclose(
        graph.link(features).toarray(), (theirs + theirs.T).toarray(), atol=1e-5
    )


def test_spreading_reaches_the_closed_form_of_zhou_et_al():
    links = graph.link(torch.rand(200, 8, generator=torch.manual_seed(0)))
    weights, sources = torch.from_numpy(links.toarray()), torch.eye(200, 3)
    normalised = weights / (weights.sum(dim=0) * weights.sum(dim=1, keepdim=True)).sqrt()
    exact = torch.linalg.solve(torch.eye(200) - 0.8 * normalised, sources)
    torch.testing.assert_close(graph.spread(links, sources, 0.8), exact, atol=1e-4, rtol=0)


@pytest.mark.parametrize("informative", ["middle", "last"])
def test_the_projection_finds_the_blocks_that_hold_the_clusters(informative):
    classes = torch.arange(600) % 30
    signal, noise = (
        clusters(classes, 32, 0.7, 0),
        torch.randn(600, 32, generator=torch.manual_seed(1)),
    )
    parts = [signal, 100 * noise] if informative == "middle" else [100 * noise, signal]
    features = torch.cat(parts, dim=1)
    assert purity(features, classes) < 0.2
    assert purity(graph.fit_projection(features, last=32)(features), classes) > 0.95


@pytest.mark.parametrize(
    "features", [torch.ones(40, 12), torch.eye(4, 12), torch.eye(2, 12).repeat(30, 1)]
)
def test_blank_images_copies_and_a_handful_give_finite_targets(features):
    bank = Bank(64, 8, 4)
    bank.load_state_dict(bank.fitted_to(features))
    assert bank.neighbour_mean(features).isfinite().all()


def test_targets_are_shared_within_a_cluster_and_never_come_from_empty_rows():
    classes = torch.arange(400) % 8
    features, bank = clusters(classes, 48, 0.8, 0), Bank(1000, 32, 16)
    bank.load_state_dict(bank.fitted_to(features[:320]))
    bank.neighbours = 6
    new, same = features[320:], classes[320:, None] == classes[320:]
    targets, raw = bank.neighbour_mean(new), F.normalize(new)
    torch.testing.assert_close(targets.norm(dim=1), torch.ones(80))
    assert (targets @ targets.T)[same].mean() > 0.9 > 0.7 > (raw @ raw.T)[same].mean()
    assert (targets @ targets.T)[~same].mean() < 0.1


def test_the_middle_features_are_timms_intermediate_means():
    backbone = build("adapt_neighbours", "backbone.depth=12").backbone.eval()
    images = torch.randn(2, 3, 16, 16)
    net = backbone.to_timm()
    maps = net.forward_intermediates(images, list(range(3, 9)), intermediates_only=True)
    theirs = torch.cat([*(each.mean(dim=(2, 3)) for each in maps), net(images)], dim=1)
    torch.testing.assert_close(backbone.with_middle(images)[0], theirs)
    assert theirs.shape[1] == backbone.middle_dim + backbone.dim


def test_patches_are_compared_only_where_both_networks_saw_one_view():
    objective = build("adapt_neighbours", "objective.turns=true")
    batch = batch_of(objective, 40)
    assert 0 < batch["same"].sum() < 40
    assert objective(batch, Step(99, 100))["patches_loss"] < 1e-5
    batch["same"] = ~batch["same"]
    assert objective(batch, Step(99, 100))["patches_loss"] > 0.01


@pytest.mark.slow
def test_it_learns_its_targets_and_the_patch_loss_holds_the_patches(tmp_path):
    data = stripes(tmp_path, 120, 0)

    def last(name, weight):
        more = ["train.steps=60", "train.batch_size=32", "train.log_every=20", "optim.lr=3e-3"]
        more += [
            f"objective.patch_weight={weight}",
            "objective.mask_ratio=0",
            "train.monitor_images=0",
        ]
        overrides = tiny(data, tmp_path / name, *more, recipe="adapt_neighbours")
        return metrics(sslvit.train("adapt_neighbours", overrides))[-1]

    free, held = last("free", 0), last("held", 10)
    assert free["pooled_loss"] < 0.3
    assert held["patches_loss"] < free["patches_loss"] / 3


def test_other_families_are_sent_to_the_other_recipe():
    swin = build("cifar/dino_swin").backbone
    with pytest.raises(sslvit.InputError, match="For a Swin, use the recipe adapt"):
        Neighbours(NeighboursConfig(), swin)
