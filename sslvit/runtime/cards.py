"""Which build of PyTorch suits this machine's NVIDIA cards.

Set-up runs this before PyTorch is installed, so it imports only the standard library. As
`python -m sslvit.runtime.cards`, it prints uv's name for that build, unless the usual one will do.
"""

import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass

USUAL_BUILD = "cu130"  # what a plain `pip install torch` brings
# Each build's oldest driver, and its least and greatest major.minor compute capability.
_BUILDS = {"cu130": (580, 7.5, 99.0), "cu126": (525, 5.0, 9.0), "cu128": (570, 7.5, 12.1)}


@dataclass(frozen=True)
class Card:
    name: str
    driver: int
    capability: float


def installed() -> list[Card]:
    """Return the cards that the driver reports, whether or not PyTorch can use them."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    output = subprocess.run(query, capture_output=True, text=True, check=False)
    rows = re.findall(r"^(.*), (\d+)[\d.]*, (\d+\.\d+)$", output.stdout, re.MULTILINE)
    return [Card(name, int(driver), float(capability)) for name, driver, capability in rows]


def build_for(cards: list[Card]) -> str | None:
    for build, (driver, least, greatest) in _BUILDS.items():
        if all(card.driver >= driver and least <= card.capability <= greatest for card in cards):
            return build
    return None


def install_advice() -> str:
    cards = installed()
    build = build_for(cards) if cards else "auto"
    if build is None:
        card = cards[0]
        return (
            f"No build of PyTorch suits a {card.name} with driver {card.driver}. It takes compute "
            "capability 5.0 or more, and driver 525 or newer (570 for Blackwell)."
        )
    return (
        "Install a build that suits the card and its driver:\n"
        f"  pip install uv && uv pip install --python {shlex.quote(sys.executable)} "
        f"--torch-backend={build} --reinstall-package torch --reinstall-package torchvision "
        "'torch>=2.11' torchvision"
    )


if __name__ == "__main__":
    suited = build_for(installed())
    print(suited if suited not in (None, USUAL_BUILD) else "")
