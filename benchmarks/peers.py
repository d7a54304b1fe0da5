"""The peers' side of each contest, with half precision, fused attention and fused AdamW.

Their images wait in memory as the bytes of the files, so they pay nothing for storage.
"""

import copy
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms as T
from work import DEVICE, Task, Work

from sslvit.data.sources.opening import open_data
from sslvit.runtime import hardware

MAE_SMALL = {
    "image_size": 32,
    "patch_size": 4,
    "hidden_size": 192,
    "num_hidden_layers": 6,
    "num_attention_heads": 3,
    "intermediate_size": 768,
    "decoder_hidden_size": 128,
    "decoder_num_hidden_layers": 2,
    "decoder_num_attention_heads": 4,
    "decoder_intermediate_size": 512,
}


def mae_model(attention: str, **shape: float) -> Any:
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    config = ViTMAEConfig(norm_pix_loss=True, attn_implementation=attention, **shape)
    return ViTMAEForPreTraining(config).to(DEVICE).train()


def mae(task: Task, compiled: bool, attention: str = "sdpa", **shape: int) -> Work:
    model = mae_model(attention, **shape)
    forward, batches = _compiled(model, compiled), _loader(task, mae_view(model.config.image_size))
    return _training(task, model, lambda: forward(pixel_values=_moved(next(batches))).loss)


def simmim(task: Task, compiled: bool, attention: str = "sdpa") -> Work:
    from transformers import SwinConfig, SwinForMaskedImageModeling

    shape = {"embed_dim": 128, "depths": [2, 2, 18, 2], "num_heads": [4, 8, 16, 32]}
    config = SwinConfig(
        image_size=192, window_size=6, drop_path_rate=0.0, attn_implementation=attention, **shape
    )
    model = SwinForMaskedImageModeling(config).to(DEVICE).train()
    forward = _compiled(model, compiled)
    batches = _loader(task, _view(192, 0.67, T.InterpolationMode.BILINEAR))

    def loss() -> Tensor:
        cells = torch.rand(task.batch_size, 36, device=DEVICE).argsort().view(-1, 6, 6) < 22
        mask = cells.repeat_interleave(8, dim=1).repeat_interleave(8, dim=2).flatten(1)
        return forward(pixel_values=_moved(next(batches)), bool_masked_pos=mask).loss

    return _training(task, model, loss, clip=5.0)


def dino(task: Task, compiled: bool, attention: str = "sdpa") -> Work:
    from lightly.loss import DINOLoss
    from lightly.models.modules import DINOProjectionHead
    from lightly.models.utils import update_momentum

    timm.layers.set_fused_attn(attention == "sdpa")
    vit = timm.create_model(
        "vit_small_patch16_224", num_classes=0, dynamic_img_size=True, drop_path_rate=0.1
    )
    head = DINOProjectionHead(384, 2048, 256, 65536, norm_last_layer=False)
    student = nn.Sequential(vit, head).to(DEVICE).train()
    other_head = DINOProjectionHead(384, 2048, 256, 65536)  # weight norm cannot be copied
    teacher = nn.Sequential(copy.deepcopy(vit), other_head).to(DEVICE).requires_grad_(False).eval()
    criterion, batches = DINOLoss(65536).to(DEVICE), _loader(task, dino_views())
    ours, theirs = _compiled(student, compiled), _compiled(teacher, compiled)

    def loss() -> Tensor:
        update_momentum(student, teacher, 0.996)
        views = [_moved(view) for view in next(batches)]
        large, small = torch.cat(views[:2]), torch.cat(views[2:])
        targets = theirs(large).chunk(2)
        return criterion(targets, [*ours(large).chunk(2), *ours(small).chunk(8)], teacher_temp=0.04)

    return _training(task, student, loss, clip=3.0)


def loading(view: Callable[[], Callable], task: Task) -> Work:
    torch.set_num_threads(1)
    batches = _loader(task, view())
    return Work(lambda: next(batches))


def features(model: str, folder: Path, held: bool = False) -> NDArray:
    """If `held`, the whole model is in half precision, its sums and norms too."""
    from transformers import AutoImageProcessor, AutoModel

    precision, files = hardware.choose_precision("auto", DEVICE), sorted(folder.iterdir())
    processor, found = AutoImageProcessor.from_pretrained(model), []
    net = AutoModel.from_pretrained(model, dtype=hardware.DTYPES[precision if held else "fp32"])
    net.to(DEVICE)

    def batch_of(paths: list[Path]) -> Tensor:
        images = [Image.open(path).convert("RGB") for path in paths]
        return processor(images, return_tensors="pt").pixel_values

    size, workers = 16 if DEVICE.type == "cpu" else 256, hardware.default_workers(DEVICE)
    with torch.inference_mode(), hardware.autocast(DEVICE, "fp32" if held else precision):
        for images in DataLoader(files, size, num_workers=workers, collate_fn=batch_of):
            found.append(net(pixel_values=_moved(images)).pooler_output.float().cpu().clone())
    return torch.cat(found).numpy()


def embedding(model: str, folder: Path, held: bool = False) -> Work:
    return Work(lambda: features(model, folder, held))


def neighbours(bank: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """On unit vectors, Euclidean distance gives cosine's order by scikit-learn's fastest path."""
    bank, queries = (nn.functional.normalize(each).numpy() for each in (bank, queries))
    vote = KNeighborsClassifier(20, algorithm="brute", weights=lambda d: np.exp(-(d**2) / 2 / 0.07))
    return torch.from_numpy(vote.fit(bank, labels.numpy()).predict(queries))


def mae_view(size: int = 224, least_area: float = 0.2) -> Callable:
    return _view(size, least_area, T.InterpolationMode.BICUBIC)


def dino_views() -> Callable:
    from lightly.transforms import DINOTransform

    return DINOTransform(n_local_views=8)


def _view(size: int, least_area: float, resampling: T.InterpolationMode) -> Callable:
    crop = T.RandomResizedCrop(size, (least_area, 1.0), interpolation=resampling)
    normalize = T.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    return T.Compose([crop, T.RandomHorizontalFlip(), T.ToTensor(), normalize])


class Photos(Dataset):
    def __init__(self, task: Task, view: Callable) -> None:
        source = open_data(task.photos)
        self.files, self.view = list(source.iterate(range(len(source)))), view

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, i: int) -> object:
        return self.view(Image.open(io.BytesIO(self.files[i])).convert("RGB"))


def _loader(task: Task, view: Callable) -> Iterator:
    photos = Photos(task, view)
    sampler, pinned = RandomSampler(photos, num_samples=10**9), task.workers > 0
    return iter(
        DataLoader(
            photos, task.batch_size, sampler=sampler, num_workers=task.workers, pin_memory=pinned
        )
    )


def _moved(images: Tensor) -> Tensor:
    return images.to(DEVICE, non_blocking=True)


def _compiled(model: nn.Module, compiled: bool) -> Callable:
    return torch.compile(model, dynamic=False) if compiled else model


def _training(task: Task, model: nn.Module, loss: Callable[[], Tensor], clip: float = 0) -> Work:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    adamw = torch.optim.AdamW(trained, lr=2e-5, betas=(0.9, 0.95), weight_decay=0.05, fused=True)

    def step() -> None:
        with hardware.autocast(DEVICE, task.precision):
            value = loss()
        value.backward()
        if clip:
            nn.utils.clip_grad_norm_(trained, clip)
        adamw.step()
        adamw.zero_grad()

    return Work(step)
