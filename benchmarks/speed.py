"""Times sslvit beside its peers, on the same photos, model, batch and precision.

Training is timed from the bytes of the files to the end of the optimizer step. Ratios are to the
peer's fastest setting.
"""

import argparse
import statistics
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import contest
import ours
import peers
import torch
from embed_job import MODEL
from large_photos import write_mosaics
from work import DEVICE, Task

from sslvit.data.packing.pack import pack
from sslvit.runtime import hardware

Results = dict[str, contest.Result]

ON_GPU = DEVICE.type == "cuda"
SMALL_MAE = str(Path(__file__).parent / "recipes" / "mae.yaml")
# Our recipe, the peer, the pack's longest side, and the batch on a CPU and on a GPU.
TRAINING = {
    "mae": ("mae_vit_b", peers.mae, None, 32, 256),
    "crossmae": ("crossmae_vit_b", peers.mae, None, 32, 256),
    "dino": ("dino_vit_s", peers.dino, None, 16, 128),
    "simmim": ("simmim_swin_b", peers.simmim, None, 16, 128),
    "mae-32px": (SMALL_MAE, partial(peers.mae, **peers.MAE_SMALL), 32, 256, 256),
}
LOADING = {
    "mae-loader": ("mae_vit_b", peers.mae_view, None),
    "mae-loader-256": ("mae_vit_b", peers.mae_view, 256),
    "mae-loader-12mp": ("mae_vit_b", peers.mae_view, "12mp"),
    "dino-loader": ("dino_vit_s", peers.dino_views, None),
}


def main() -> None:
    names = [*TRAINING, *LOADING, "embed", "knn"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of a few hundred JPEG photos")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-compile", action="store_true", help="skip the compiled contenders")
    args = parser.parse_args()
    precision = hardware.choose_precision(args.precision, DEVICE)
    limit = contest.matmul_rate(precision)

    with tempfile.TemporaryDirectory() as scratch:
        packs = {side: Path(scratch) / str(side) for side in (None, 256, 32)}
        for side, out in packs.items():
            pack(args.photos, out, max_side=side)
        if "mae-loader-12mp" in args.only:
            packs["12mp"] = Path(scratch) / "12mp"
            pack(write_mosaics(packs[None], Path(scratch) / "mosaics"), packs["12mp"])
        machine = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} threads"
        print(f"{machine}, torch {torch.__version__}, {precision}: {limit / 1e9:,.0f} GFLOP/s")
        results = []
        for name in args.only:
            if name in TRAINING:
                results.append(training(name, packs, precision, limit, args))
            elif name in LOADING:
                results.append(loading(name, packs, args.rounds))
            elif name == "embed":
                results.append(embedding(args.photos, args.rounds))
            else:
                results.append(neighbours(args.rounds))
    ours_only = [result for each in results for who, result in each.items() if "sslvit" in who]
    sys.exit(any(result.failure for result in ours_only))


def training(
    name: str, packs: dict, precision: str, limit: float, args: argparse.Namespace
) -> Results:
    recipe, peer, side, *batch_sizes = TRAINING[name]
    workers, steps = hardware.default_workers(DEVICE), 50 if ON_GPU else 5 if side else 1
    task = Task(packs[side], batch_sizes[ON_GPU], precision, workers, steps)
    contenders = {
        who + ", compiled" * compiled: partial(work, task, compiled)
        for who, work in (("peer", peer), ("sslvit", partial(ours.training, recipe)))
        for compiled in ([False] if args.no_compile else [False, True])
    }
    if not ON_GPU and precision == "bf16":  # where the fused kernel is slow
        contenders["peer, plain attention"] = partial(peer, task, False, "eager")
    results = contest.run(contenders, task, args.rounds, counted="sslvit")
    operations = results["sslvit"].operations
    for who in (who for who in results if "sslvit" in who and results[who].rates):
        share = operations * statistics.median(results[who].rates) / limit
        results[who].note += f", {share:.0%} of the matmul rate"
    return show(f"{name}: batch {task.batch_size}, {operations / 1e9:.3g} GFLOP per image", results)


def loading(name: str, packs: dict, rounds: int) -> Results:
    recipe, view, side = LOADING[name]
    shrunk = isinstance(side, int)
    task = Task(packs[side], 16 if side == "12mp" else 64, "fp32", workers=0, steps=4)
    originals = replace(task, photos=packs[None]) if shrunk else task
    contenders = {"peer": partial(peers.loading, view, originals)}
    if shrunk:
        contenders["peer, on the pack"] = partial(peers.loading, view, task)
    contenders["sslvit"] = partial(ours.loading, recipe, task)
    return show(f"{name}: one core", contest.run(contenders, task, rounds))


def embedding(photos: Path, rounds: int) -> Results:
    """From the model's name and a folder to the features."""
    task = Task(photos, len(list(photos.iterdir())), "auto", workers=0, steps=1)
    contenders = {
        "peer": partial(peers.embedding, MODEL, photos),
        "peer, all in half": partial(peers.embedding, MODEL, photos, held=True),
        "sslvit": partial(ours.embedding, MODEL, photos),
    }
    title = f"embed: {task.batch_size} photos by {MODEL}"
    return show(title, contest.run(contenders, task, rounds))


def neighbours(rounds: int) -> Results:
    torch.manual_seed(0)
    centres, labels = torch.randn(100, 768), torch.randint(100, (110_000,))
    features = 0.15 * centres[labels] + torch.randn(110_000, 768)
    problem = features[10_000:], labels[10_000:], features[:10_000]
    results, answers = {who: contest.Result() for who in ("peer", "sslvit")}, {}
    for _ in range(min(rounds, 3)):
        for who, side in (("peer", peers), ("sslvit", ours)):
            seconds = contest.timed(
                lambda w=who, s=side: answers.update({w: s.neighbours(*problem)})
            )
            results[who].rates.append(10_000 / seconds)
    results["sslvit"].note = f"{(answers['peer'] == answers['sslvit']).sum():,} answers the same"
    return show("knn: 10,000 queries on 100,000 x 768", results)


def show(title: str, results: Results) -> Results:
    print(f"\n{title}\n{'':22}{'images/s (range)':>24}{'ratio (range)':>20}{'peak GB':>9}")
    peers_rates = [each.rates for who, each in results.items() if "peer" in who and each.rates]
    fastest = max(peers_rates, key=statistics.median, default=[])
    for who, result in results.items():
        ratios = [a / b for a, b in zip(result.rates, fastest, strict=False)]
        memory = f"{result.gigabytes:.2f}" if result.gigabytes else ""
        columns = f"{contest.spread(result.rates):>24}{contest.spread(ratios):>20}{memory:>9}"
        print(f"{who:22}{columns}  {result.note}", flush=True)
    return results


if __name__ == "__main__":
    main()
