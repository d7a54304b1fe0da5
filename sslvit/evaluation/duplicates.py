"""Val images that are also train images."""

import torch
from torch import Tensor

from sslvit.evaluation import weighted_knn

SIDE = 16  # pixels, to which both are shrunk
_SAME_PICTURE = 0.995  # correlation of two images' pixels


def duplicates(bank: Tensor, queries: Tensor, device: torch.device) -> list[int]:
    """The queries whose picture is in the bank, even if saved again or at another size."""
    similarity, index = weighted_knn.nearest(
        _centred(queries), _centred(bank), 1, device, quiet=True
    )
    close = (queries - bank[index[:, 0]]).abs().mean(dim=1) < 4  # of 255
    alike = ((similarity[:, 0] > _SAME_PICTURE) & close).tolist()
    known = {hash(row.tobytes()) for row in bank.numpy()}  # a blank picture has no correlation
    return [i for i, row in enumerate(queries.numpy()) if alike[i] or hash(row.tobytes()) in known]


def _centred(pixels: Tensor) -> Tensor:
    """Each channel loses its mean, or any two faint pictures of one colour would correlate."""
    channels = pixels.unflatten(1, (-1, SIDE**2))
    return (channels - channels.mean(dim=2, keepdim=True)).flatten(1)
