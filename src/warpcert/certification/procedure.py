"""How votes are drawn and judged. All of it is fixed before the first draw."""

from dataclasses import dataclass

from warpcert.errors import WarpcertError, whole_number
from warpcert.smoothing.edits import NO_EDITS, Edits

MAX_SAMPLES = 10**9
#: A yes-or-no question needs only this many selection draws: it is lost anyway unless one class clearly leads.
_SEQUENTIAL_SELECTION = 24


@dataclass(frozen=True)
class Procedure:
    samples: int = 1000
    selection_samples: int = 100
    alpha: float = 0.001
    seed: int = 0
    #: Ask only whether this radius (one for each part of a composition) holds, and stop as soon as that is known.
    radius: tuple[float, ...] | None = None
    #: Reuse draws and their votes from one σ to the next.
    share: bool = True
    #: For a whole scan, the points that may be added and deleted together with all that is certified.
    edits: Edits = NO_EDITS

    def __post_init__(self) -> None:
        selecting = whole_number("selection samples", self.selection_samples, 1, MAX_SAMPLES)
        checked = {
            "samples": whole_number("samples", self.samples, 1, MAX_SAMPLES),
            "selection_samples": min(selecting, _SEQUENTIAL_SELECTION) if self.radius else selecting,
            "alpha": checked_alpha(self.alpha),
            "seed": whole_number("seed", self.seed, 0, 2**63),
            "share": bool(self.share),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def stopping_rule(self) -> str:
        return "sequential" if self.radius else "fixed"


def checked_alpha(alpha: float) -> float:
    if not 0 < alpha < 1:
        raise WarpcertError(f"α must be between 0 and 1, not {alpha}")
    return float(alpha)
