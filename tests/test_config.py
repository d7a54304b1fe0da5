import pytest

from sslvit import InputError
from sslvit.run.config import load_config
from sslvit.runtime import yaml_config


def test_a_recipe_is_found_by_name_or_by_its_path_in_a_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config("configs/cifar/mae_vit.yaml") == load_config("cifar/mae_vit")
    with pytest.raises(InputError, match="Did you mean mae_vit_l"):
        load_config("mae_vit_large")


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("optim.lr=1e-4", 1e-4),
        ("optim.betas=0.8,0.9", [0.8, 0.9]),
        ("train.steps=1e5", 100_000),
        ("train.steps=null", None),
        ("train.batch_size=064", 64),
        ("train.epochs=010", 10.0),
        ("optim.layer_decay=1.000", 1.0),
        ("backbone.image_size='16'", 16),
        ("backbone.image_size=[032, '64']", [32, 64]),
        ("backbone.channels='1'", 1),
        ("train.compile=false", False),
        ("train.compile=True", True),
        ("train.compile=auto", "auto"),
        ("train.precision=BF16", "bf16"),
        ("backbone.image_size=[32, 64]", [32, 64]),
        ("data.val=null", None),
        ("output_dir=007", "007"),
        ("data.train={a,b}/x-{00..09}.tar", "{a,b}/x-{00..09}.tar"),
        ("data.train=photos #1: ${a}=b", "photos #1: ${a}=b"),
        (r"data.train=a\${b}", r"a\${b}"),
    ],
)
def test_overrides_are_read_by_their_keys_type_and_survive_saving(tmp_path, override, value):
    loaded = load_config("mae_vit_b", [override])
    found = yaml_config.flatten(loaded)[override.partition("=")[0]]
    assert (found, type(found)) == (value, type(value))
    (tmp_path / "saved.yaml").write_text(yaml_config.to_yaml(loaded))
    assert load_config(tmp_path / "saved.yaml") == loaded


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.weight_decy=0.1", r"Did you mean optim\.weight_decay"),
        ("batch_size=8", r"Did you mean train\.batch_size"),
        ("train.lr=8", r"Did you mean optim\.lr"),
        ("objective.name=mea", "Did you mean mae"),
        ("train.steps=many", r"train\.steps must be a whole number, not 'many'"),
        ("train.steps=2.5", "must be a whole number"),
        ("train.steps=1.000", "must be a whole number"),
        ("train.steps=1,000", "must be a whole number"),
        ("objective.crop_area=[0.9,0.2]", r"crop_area must be \[least, greatest\], not"),
        ("backbone.image_size=[8,8,8]", r"one number or \[height, width\]"),
        ("backbone.depth=[]", "one or more numbers"),
        ("train.steps=true", "must be a whole number"),
        ("train.batch_size=", "must be a whole number"),
        ("train.batch_size=0", "at least 1"),
        ("train.batch_size=???", "must be a whole number"),
        ("train.batch_size=${nothing}", "must be a whole number"),
        ("train.precision=half", "one of auto, fp32, bf16, fp16"),
        ("optim.lr=0,001", "must be a number"),
        ("optim.lr=nan", "above 0"),
        ("optim.warmup=40", "fraction of the run"),
        ("optim.betas=[0.9", "a list"),
        ("optim.betas=[[1], [2]]", "a list"),
        ("backbone.mean=[124,116,104]", "from 0 to 1"),
        ("https://me:secret@host/a.tar?key=1", "^An address needs its key[^@]*$"),
        ("train=5", "is a section"),
        ("train.steps", "key=value"),
    ],
)
def test_a_wrong_override_names_the_cause(override, message):
    with pytest.raises(InputError, match=message):
        load_config("mae_vit_b", [override])


CLEAN = "objective:\n  name: mae\ndata:\n  train: café\noptim:\n  lr: 1e-3\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("---\n# title\n\n" + CLEAN + "train:\n  # steps: 1\n").encode(),
        CLEAN.replace("optim", "Optim").replace("lr", "LR").replace("mae", "MAE").encode(),
        "objective.name: mae\ndata.train: café\noptim.lr: 0.001".encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    (tmp_path / "mine.yaml").write_bytes(saved)
    loaded = load_config(tmp_path / "mine.yaml")
    assert (loaded.data.train, loaded.optim.lr, loaded.output_dir) == ("café", 1e-3, "runs/mine")


def test_numbers_in_a_file_mean_what_they_say(tmp_path):
    numbers = 'seed: ${train.batch_size}\ntrain: {batch_size: 064}\nbackbone: {image_size: "16"}\n'
    (tmp_path / "mine.yaml").write_text(CLEAN + numbers + "output_dir: 007\n", encoding="utf-8")
    loaded = load_config(tmp_path / "mine.yaml")
    assert (loaded.seed, loaded.train.batch_size, loaded.backbone.image_size) == (64, 64, 16)
    assert loaded.output_dir == "007"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("  lr", "\tlr"), "line 6"),
        (CLEAN + "optim:\n  lr: 1\n", "duplicate key"),
        (CLEAN + "optim.lr: 1\n", "twice"),
        (CLEAN + "seed: !!python/object/apply:os.getpid []\n", "Cannot read"),
        (CLEAN + "seed: ${nothing}\n", "nothing"),
        (CLEAN + "trian: {}\n", "Unknown key trian"),
        (CLEAN + "output_dir: 2026.10\n", "Put it in quotes"),
        (CLEAN + "train: {steps: 1.000}\n", r"train\.steps must be a whole number, not '1\.000'"),
        (CLEAN + "train: {steps: 1:30}\n", "whole number, not '1:30'"),
        ("- a\n- b\n", "key: value"),
        ("", r"objective\.name"),
        ("#" * 2**21, "too big"),
    ],
    ids=lambda text: text[-16:],
)
def test_a_wrong_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "mine.yaml")
