import pickle
import random
import shutil

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import sslvit
from ranks import Ranks
from sslvit.backbones.build import whiten_stem
from sslvit.data.sources.opening import open_data
from sslvit.data.transforms.crops import RandomCrop
from sslvit.features import extraction, speed
from sslvit.features.fitting import bands_of_teacher
from sslvit.interchange.load import load_backbone
from sslvit.interchange.provenance import provenance_of
from sslvit.objectives.distill import Distill
from sslvit.run import budget
from sslvit.runtime.run_folder import RunFolder
from sslvit.runtime.schedules import Step
from sslvit.training.trainer import Trainer
from support import (
    Killed,
    assert_bit_identical,
    batch_of,
    build,
    losses,
    metrics,
    on_cpu_only,
    randomised,
    saved_tensors,
    timm_folder,
    tiny,
    tiny_teacher,
    train_until,
)

VIT, SWIN = "eurosat/distill_vit", "eurosat/distill_swin"
AS_IT_IS = ["objective.crop_area=[1,1]", "objective.flip=false", "objective.turns=false"]
CACHED, LIVE = "objective.targets=cached", "objective.targets=live"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SSLVIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def taught(monkeypatch):
    """How many images the teacher has been shown, blank ones aside."""
    counts, whole = [], Distill.as_rows

    def counted(self, found):
        counts.append(len(found.pooled.unique(dim=0)) if len(found.pooled) > 1 else 0)
        return whole(self, found)

    monkeypatch.setattr(Distill, "as_rows", counted)
    return counts


def train(data, out, *more, recipe=VIT):
    return sslvit.train(recipe, tiny(data, out, "train.steps=3", *more, recipe=recipe))


def between(grid, y, x):
    """Bilinear, at a place from 0 to 1 in [h, w, D]."""
    y, x = (min(max(at * n - 0.5, 0), n - 1) for at, n in zip((y, x), grid.shape, strict=False))
    return sum(
        max(0, 1 - abs(y - row)) * max(0, 1 - abs(x - column)) * grid[row, column]
        for row, column in np.ndindex(grid.shape[:2])
    )


def through_timm(objective, image, keep):
    """The student's tokens, [K, D], by timm's own forward pass on what it is to see."""
    backbone = objective.backbone
    net = backbone.to_timm()
    if backbone.family == "ViT":
        tokens = net._pos_embed(net.patch_embed(image[None]))
        tokens = torch.cat([tokens[:, :1], tokens[:, 1 + keep]], dim=1)
        return net, net.norm(net.blocks(tokens))[0, 1:]
    (top, left), (bottom, right) = (divmod(int(n), 4) for n in (keep[0], keep[-1]))
    window = image[None, :, 4 * top : 4 * bottom + 4, 4 * left : 4 * right + 4]
    if len(keep) == 16:
        return net, net.forward_features(window).flatten(0, 2)
    return backbone.net, backbone(window).patches[0]  # other sizes have a test of their own


@pytest.mark.parametrize("recipe", [VIT, SWIN])
@pytest.mark.parametrize("mask_ratio", [0, 0.75])
def test_the_loss_and_its_gradient_are_the_formulas(recipe, mask_ratio):
    settings = f"objective.mask_ratio={mask_ratio}", "objective.patch_weight=0.7"
    objective = randomised(build(recipe, *settings))
    batch, teacher = batch_of(objective, 5), load_backbone(tiny_teacher())
    for head in objective.heads.values():
        head.mean.normal_(), head.deviation.fill_(1.3)
    objective(batch, Step(0, 1))["loss"].backward()
    found = {name: p.grad.clone() for name, p in objective.named_parameters() if p.grad is not None}
    objective.zero_grad()

    def error(name, ours, theirs):
        head = objective.heads[name]
        answer = head.linear.weight @ ours + head.linear.bias
        return ((answer - (theirs - head.mean) / 1.3) ** 2).sum() / 24

    expected, gradients = 0, {}
    for i, keep in enumerate(batch["keep"]):
        assert len(keep) == 16 * (1 - mask_ratio)
        with torch.no_grad():
            seen = teacher.normalize(batch["teacher_images"][i : i + 1])
            theirs = teacher.to_timm().forward_features(seen)[0]
        net, ours = through_timm(objective, objective.backbone.normalize(batch["images"])[i], keep)
        loss = error("pooled", ours.mean(dim=0), theirs[0])
        for token, number in zip(ours, keep.tolist(), strict=True):
            y, x = ((n + 0.5) / 4 for n in divmod(number, 4))
            target = between(theirs[1:].view(6, 6, 24), y, x)
            loss = loss + 0.7 * error("patches", token, target) / len(keep)
        named = dict(net.named_parameters("backbone.net"))
        named |= objective.heads.named_parameters("heads")
        of_each = torch.autograd.grad(loss / 5, list(named.values()), allow_unused=True)
        for name, gradient in zip(named, of_each, strict=True):
            gradients[name] = gradients.get(name, 0) + gradient
        expected += loss.item() / 5
    assert objective(batch, Step(0, 1))["loss"].item() == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(found, gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("size", [(8, 8), (8, 16)])
def test_a_patch_is_told_its_place_under_any_crop_flip_and_turn(size):
    y, x = torch.meshgrid(*((torch.arange(n) + 0.5) / n * 2 - 1 for n in (96, 128)), indexing="ij")
    crop, seen = RandomCrop(size, (0.2, 1), turns=True), set()
    random.seed(0)
    for _ in range(60):
        window = crop.draw(128, 96)
        seen.add((window.flip, window.turns))
        shown = torch.nn.functional.avg_pool2d(crop.cut(torch.stack([x, y]), window), 4)
        centres = window.centres(shown.shape[1:], torch.arange(shown[0].numel()))
        assert (centres - shown.flatten(1).T).abs().max() < 0.01
    assert len(seen) == 8


@pytest.mark.parametrize("recipe", [VIT, SWIN])
def test_cached_targets_are_the_live_ones_of_a_whole_image(tmp_path, recipe):
    (tmp_path / "images").mkdir()
    for i, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (20, 24, 24, 3), "u1")):
        Image.fromarray(pixels).save(tmp_path / "images" / f"{i}.png")
    cached, live = (
        losses(train(tmp_path / "images", tmp_path / how[-4:], how, *AS_IT_IS, recipe=recipe))
        for how in (CACHED, LIVE)
    )
    assert cached == pytest.approx(live, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [VIT, SWIN])
def test_the_student_learns_both_kinds_of_features(shards, tmp_path, recipe):
    more = CACHED, "objective.mask_ratio=0", "train.steps=150", "optim.lr=1e-2"
    last = metrics(train(shards, tmp_path / "run", *more, *AS_IT_IS, recipe=recipe))[-1]
    assert max(last["pooled_loss"], last["patches_loss"]) < 0.5  # guessing gives 1


@pytest.mark.slow
def test_the_teacher_sees_each_image_once_however_often_it_is_stopped(
    images, tmp_path, taught, monkeypatch
):
    total, counted = len(list(images.rglob("*.png"))), Distill.as_rows

    def killed(self, found):
        if sum(taught) >= 12:
            raise Killed
        return counted(self, found)

    monkeypatch.setattr(extraction, "batch_size", lambda *_: 6)
    monkeypatch.setattr(extraction, "_BYTES_PER_DOWNLOAD", 1)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Distill, "as_rows", killed)
        train(images, tmp_path / "a", CACHED)
    train(images, tmp_path / "a", CACHED)
    train(images, tmp_path / "b", CACHED, recipe=SWIN)
    assert total - 1 <= sum(taught) <= total
    train(images, tmp_path / "c", CACHED, "objective.teacher_size=16")
    assert sum(taught) >= 2 * (total - 1)


@pytest.mark.slow
@on_cpu_only
def test_a_resumed_run_keeps_its_choice_and_refills_a_lost_cache(shards, tmp_path, monkeypatch):
    def settings(name):
        return tiny(shards, tmp_path / name, "train.minutes=1", recipe=VIT)

    monkeypatch.setattr(budget, "fit_to_minutes", lambda *_: 6)
    monkeypatch.setattr(speed, "images_per_second", lambda *_: 5)
    whole = sslvit.train(VIT, settings("whole"))
    assert list((tmp_path / "cache").rglob("*.features"))
    train_until(5, VIT, settings("broken"))
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(speed, "images_per_second", lambda *_: 1e6)
    assert_bit_identical(sslvit.train(VIT, settings("broken")), whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("epochs", "room", "how"), [(1, 1, "live"), (3, 1, "once"), (3, 1e-5, "live"), (101, 1, "live")]
)
def test_the_default_follows_the_data_and_the_budget(
    shards, tmp_path, capsys, monkeypatch, epochs, room, how
):
    monkeypatch.setenv("SSLVIT_CACHE_GB", str(room))
    more = "train.steps=null", f"train.epochs={epochs}"
    train_until(0, VIT, tiny(shards, tmp_path / "run", *more, recipe=VIT))
    assert f" {how}, at 24x24" in capsys.readouterr().out


def test_features_that_the_cache_cannot_hold_are_refused(shards, tmp_path, monkeypatch, taught):
    monkeypatch.setenv("SSLVIT_CACHE_GB", "1e-5")
    with pytest.raises(sslvit.InputError, match="Raise SSLVIT_CACHE_GB"):
        train(shards, tmp_path / "run", CACHED)
    assert not taught


def test_an_unreadable_image_is_replaced_with_its_targets(images, tmp_path):
    broken, copied = (shutil.copytree(images, tmp_path / name) for name in ("broken", "copied"))
    (broken / "bee" / "0.png").write_bytes((images / "bee" / "0.png").read_bytes()[:60])
    shutil.copy(images / "bee" / "1.png", copied / "bee" / "0.png")  # which stands in for it
    more = CACHED, "train.steps=8", "data.max_unreadable=0.5", "backbone.whitened_stem=false"
    ours, theirs = (train(data, tmp_path / f"{data.name}-run", *more) for data in (broken, copied))
    assert any(line.get("unreadable_images") for line in metrics(ours))
    assert losses(ours) == pytest.approx(losses(theirs), rel=1e-4)


def test_spawned_workers_can_read_the_cache_even_once_it_is_evicted(shards, tmp_path, monkeypatch):
    monkeypatch.setenv("SSLVIT_CACHE", str(tmp_path / "cache"))

    def check(self, *_):
        next(tmp_path.rglob("*.features")).unlink()
        copied = pickle.loads(
            pickle.dumps((self.objective.extra_input(), self.objective.transform()))
        )
        assert torch.equal(copied[0](3, b""), self.objective.cache(3, b""))
        raise Killed

    monkeypatch.setattr(Trainer, "step", check)
    with pytest.raises(Killed):
        train(shards, tmp_path / "run", CACHED)


@pytest.mark.slow
def test_the_teacher_is_named_but_never_saved_and_may_not_change(shards, tmp_path):
    teacher = shutil.copytree(tiny_teacher(), tmp_path / "tutor")
    more = f"objective.teacher={teacher}", "train.report=true"
    settings = tiny(shards, tmp_path / "run", *more, recipe=VIT)
    run = sslvit.train(VIT, settings)
    files = saved_tensors(RunFolder(run).latest_checkpoint()).values()
    of_its_width = [name for file in files for name, t in file.items() if 24 in t.shape]
    assert of_its_width
    assert all("heads." in name for name in of_its_width)
    assert "Its teacher: Began as `tutor`, whose licence still applies." in provenance_of(run)
    assert str(tmp_path) not in (run / "report.html").read_text()
    assert "What the student sees" in (run / "report.html").read_text()

    weights = teacher / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(sslvit.InputError, match=r"objective\.teacher holds another model"):
        sslvit.train(VIT, settings)


@pytest.mark.slow
@pytest.mark.parametrize("more", [[CACHED], [LIVE], [CACHED, "train.fsdp=true"]])
def test_two_ranks_take_the_steps_of_one(shards, tmp_path, more):
    words = tiny(shards, tmp_path / "two", "train.steps=3", "optim.name=adamw", *more, recipe=VIT)
    Ranks(2, "pretrain", "--config", VIT, *words).end()
    one = train(shards, tmp_path / "one", "optim.name=adamw", more[0])
    assert losses(tmp_path / "two") == pytest.approx(losses(one), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("how", [CACHED, LIVE])
def test_a_cnn_teaches_and_learns_and_an_onnx_file_teaches(shards, tmp_path, how):
    timm_folder(tmp_path / "cnn", "test_resnet")
    teacher = f"objective.teacher={tmp_path / 'cnn'}", "objective.teacher_size=[64,96]"
    vit = train(shards, tmp_path / "vit", how, *teacher)
    sslvit.export(vit, tmp_path / "onnx", "onnx")
    student = [f"backbone.{key}=null" for key in ("patch_size", "width", "depth", "heads", "pool")]
    student += [
        "backbone.name=test_resnet",
        "backbone.image_size=64",
        "objective.teacher_size=null",
    ]
    from_onnx, from_run = (
        losses(train(shards, tmp_path / f"of {name}", how, *student, f"objective.teacher={model}"))
        for name, model in {"onnx": tmp_path / "onnx", "run": vit}.items()
    )
    assert from_onnx == pytest.approx(from_run, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("how", [CACHED, LIVE])
def test_teacher_and_student_each_read_their_own_bands(tmp_path, how):
    def tiles(name, changed=None):
        (tmp_path / name).mkdir()
        for i, tile in enumerate(np.random.default_rng(0).integers(0, 3000, (20, 16, 16, 5), "u2")):
            if changed is not None:
                tile[..., changed] = tile[::-1, :, changed].copy()
            layout = {"photometric": "minisblack", "planarconfig": "contig"}
            tifffile.imwrite(tmp_path / name / f"{i}.tif", tile, **layout)
        return tmp_path / name

    def targets(run):
        return saved_tensors(RunFolder(run).latest_checkpoint())["objective.safetensors"][
            "heads.pooled.mean"
        ]

    data = {"plain": tiles("plain"), "first": tiles("first", 0), "last": tiles("last", 4)}
    wide = {
        name: train(each, tmp_path / f"wide {name}", how, "data.bands=[5,4,3,2,1]")
        for name, each in data.items()
    }
    assert load_backbone(wide["plain"]).spec.channels == 5
    assert torch.equal(targets(wide["plain"]), targets(wide["first"]))
    assert not torch.equal(targets(wide["plain"]), targets(wide["last"]))

    teacher = f"objective.teacher={wide['plain']}", "objective.teacher_size=null"
    narrow = {
        name: train(data[name], tmp_path / f"narrow {name}", how, "data.bands=[2,3,4]", *teacher)
        for name in ("plain", "last")
    }
    assert load_backbone(narrow["plain"]).spec.channels == 3
    assert not torch.equal(targets(narrow["plain"]), targets(narrow["last"]))


@pytest.mark.parametrize(("in_file", "read"), [(4, None), (6, (3, 2, 1, 4))])
def test_a_teacher_of_all_the_files_bands_keeps_their_order(tmp_path, in_file, read):
    tile = np.random.default_rng(0).integers(0, 3000, (16, 16, in_file), "u2")
    tifffile.imwrite(tmp_path / "0.tif", tile, photometric="minisblack", planarconfig="contig")
    timm_folder(tmp_path / "teacher", "test_resnet", in_chans=4)
    spec = load_backbone(tmp_path / "teacher").spec
    assert bands_of_teacher(spec, open_data([tmp_path / "0.tif"]), [3, 2, 1, 4]) == read


def test_the_first_loss_is_about_one_whatever_the_teachers_scale():
    objective = build(VIT)
    norm = objective.teacher.backbone.net.norm
    norm.weight.mul_(300), norm.bias.add_(50)
    batch = batch_of(objective, 32)
    with torch.no_grad():
        objective.initialise(batch)
        for head in objective.heads.values():
            head.linear.weight.zero_(), head.linear.bias.zero_()
    found = objective(batch, Step(0, 1))
    assert (found["pooled_loss"].item(), found["patches_loss"].item()) == pytest.approx(
        (1, 1), 1e-4
    )


def test_a_whitened_stem_evens_out_the_directions_of_its_patches():
    backbone = build(VIT).backbone
    images = backbone.normalize(batch_of(build(VIT), 100)["images"])
    patches = images.unfold(2, 4, 4).unfold(3, 4, 4).permute(0, 2, 3, 1, 4, 5).reshape(-1, 48)
    whiten_stem(backbone, images)
    outputs = backbone.net.patch_embed(images).flatten(0, 1).detach()
    before, after = (np.linalg.eigvalsh(np.cov(x.T))[::-1][:32] for x in (patches, outputs))
    expected = before * (before + 1e-5 * before[0]) ** -0.75
    np.testing.assert_allclose(after, 32 * expected / expected.sum(), rtol=1e-2)
    assert outputs.mean(dim=0).abs().max() < 1e-3

    weights = backbone.net.patch_embed.proj.weight.clone()
    whiten_stem(backbone, torch.ones_like(images))
    assert torch.equal(backbone.net.patch_embed.proj.weight, weights)


def test_an_ema_teacher_is_whitened_as_its_student_is(shards, tmp_path, monkeypatch):
    def check(self, *_):
        ours, theirs = (
            each.net.patch_embed.proj.weight
            for each in (self.objective.backbone, self.objective.encoder())
        )
        assert ours is not theirs
        assert torch.equal(ours, theirs)
        assert not torch.equal(ours, build("cifar/dino_vit").backbone.net.patch_embed.proj.weight)
        raise Killed

    monkeypatch.setattr(Trainer, "step", check)
    with pytest.raises(Killed):
        train(shards, tmp_path / "run", "backbone.whitened_stem=true", recipe="cifar/dino_vit")
