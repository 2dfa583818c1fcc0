"""The command line for a job that recorded none. INPUT and MODEL stand for what only its hashes identify."""

import shlex
from collections.abc import Iterable
from typing import Any

from warpcert.runs.settings import CertifySettings, Settings, VerifySettings


def command_for(settings: Settings) -> str:
    options: dict[str, Any] = {
        "points": settings.points,
        "limit": settings.objects,
        "deformation": settings.deformation,
    }
    if isinstance(settings, CertifySettings):
        options |= _certifying(settings)
    if isinstance(settings, VerifySettings):
        options |= _verifying(settings)
    words = ["warpcert", settings.kind, "INPUT", "--model", "MODEL"]
    for name, value in options.items():
        if value:
            words.append(f"--{name}" if value is True else f"--{name}={value}")
    return shlex.join(words)


def _joined(values: Iterable[float], between: str) -> str:
    return between.join(map(repr, values))


def _certifying(settings: CertifySettings) -> dict[str, Any]:
    procedure, sampler = settings.procedure, settings.whole_scan
    return {
        "sigma": ",".join(_joined(sigma, "+") for sigma in settings.sigmas),
        "radius": _joined(procedure.radius or (), "+"),
        "protocol": settings.protocol,
        "samples": procedure.samples,
        "selection-samples": procedure.selection_samples,
        "alpha": f"{procedure.alpha * settings.alpha_split:.12g}",
        "seed": str(procedure.seed),
        "no-share": not procedure.share,
        "whole-scan" if sampler else "no-whole-scan": True,
        "units": sampler and sampler.units,
        "no-normalize": sampler is not None and sampler.normalization == "none",
        **procedure.edits._asdict(),
    }


def _verifying(settings: VerifySettings) -> dict[str, Any]:
    return {
        "deformation": settings.deformation if settings.ranges else None,
        "bound": None if settings.tolerance else ",".join(_joined(ends, ":") for ends in settings.ranges),
        "tolerance": settings.tolerance,
        "jitter": settings.jitter,
        "budget": settings.budget,
    }
