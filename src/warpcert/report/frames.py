"""Finding a scan's certificate again, in `certify --json` output or in a run."""

import json
from pathlib import Path
from typing import Any

from warpcert.data.files import blame, check_file
from warpcert.errors import WarpcertError
from warpcert.naming import numbers
from warpcert.report.results import load_results
from warpcert.report.wording import sigma_text
from warpcert.study.store import is_run

Record = dict[str, Any]
_NEEDED = ("name", "frame", "radius", "sigma", "deformation", "protocol", "model_hash", "prediction")


def read_certificates(path: Path) -> dict[str, list[Record]]:
    """By object name."""
    with blame(path):
        check_file(path)
        lines = None if is_run(path) else path.read_text(encoding="utf-8-sig").splitlines()
        found: dict[str, list[Record]] = {}
        for record in (
            load_results(path).records() if lines is None else (json.loads(line) for line in lines if line.strip())
        ):
            if all(name in record for name in _NEEDED):
                found.setdefault(record["name"], []).append(record)
        if not found:
            raise WarpcertError("it has no certificates; make them with certify --json or --out")
        return found


def certificate_for(
    name: str, certificates: dict[str, list[Record]], model_hash: str, wanted: dict[str, Any]
) -> Record:
    """The object's certificate with the largest radius, among those for this model and the `wanted` fields."""
    own = next(iter(certificates.values())) if len(certificates) == 1 else certificates.get(name)
    if own is None:
        raise WarpcertError(
            f"none of the {len(certificates)} certified objects is named {name}; keep the name, or give only its line"
        )
    if len({json.dumps(record["frame"]) for record in own}) > 1:
        raise WarpcertError(f"several certified objects are named {own[0]['name']}; give only the right one's line")
    if not (own := [record for record in own if record["model_hash"] == model_hash]):
        raise WarpcertError("the certificate is for other weights, and says nothing about this model")
    matching = [
        record for record in own if all(_same(record[field], value) for field, value in wanted.items() if value)
    ]
    if not matching:
        certified = (
            f"{own[0]['deformation']} at σ = {sigma_text(numbers(own[0]['sigma']))}, {own[0]['protocol']} protocol"
        )
        raise WarpcertError(f"the certificate is for {certified}, and says nothing about other noise")
    return max(matching, key=lambda record: record["radius"])


def _same(stored: Any, wanted: Any) -> bool:
    return stored == wanted if isinstance(stored, str) else numbers(stored) == numbers(wanted)
