"""What the commands that run a model share. Imported only once one of them runs."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import typer

from warpcert.data import Dataset, load_dataset
from warpcert.data.classes import class_names
from warpcert.models import Network, load_model
from warpcert.progress import printable, say
from warpcert.report import Results
from warpcert.report.records import records
from warpcert.report.wording import sigma_text
from warpcert.smoothing import Smoothing
from warpcert.study.jobs import Job
from warpcert.study.runner import run_jobs
from warpcert.study.store import StoredJob, stored_objects
from warpcert.study.work import Piece, Row

#: A command's parsed options, by name.
Given = dict[str, Any]


def model_from(given: Given) -> tuple[str, Network]:
    options = {name: given.get(name) for name in ("points", "k", "pooling")}
    network = load_model(
        given["model"], given["weights"], up=given["model_up"], classes=class_names(given["classes"]), **options
    )
    card = network.card
    if card.layout:
        facts = [f"{card.points} points (--points)", f"trained {card.up} up (--model-up)"]
        facts += [
            f"{name} {network.settings[name]} (--{name})" for name in ("k", "pooling") if name in network.settings
        ]
        facts += [f"classes {card.classes[0]} to {card.classes[-1]} (--classes)"] if card.classes else []
        say(f"{card.layout}. The file cannot tell these, so check them: {', '.join(facts)}.")
    return Path(given["weights"] or given["model"]).name.removesuffix(".safetensors").removesuffix(".pth"), network


def data_from(given: Given, network: Network | None = None) -> Dataset:
    options = {name: given[name] for name in ("split", "limit", "stratified", "up", "variant", "seed")}
    normalize = given["normalize"] and not (network and network.card.normalization == "none")
    data = load_dataset(
        list(given["inputs"]),
        points=network.card.points if network else given["points"],
        normalize=normalize,
        **options,
    )
    if dropped := sum(cloud.frame.dropped for cloud in data.clouds):
        say(f"Dropped {dropped:,} rows that are not finite.")
    if short := sum(
        cloud.frame.weights is None and len(set(cloud.frame.chosen.tolist())) < data.size for cloud in data.clouds
    ):
        say(f"Repeated the points of {short:,} of the clouds, to reach {data.size}.")
    return data


def mention_other_noise(network: Network, levels: Iterable[Smoothing]) -> None:
    noise = network.card.noise
    if noise and any(
        (level.deformation.name, level.name, level.sigmas) != tuple(vars(noise).values()) for level in levels
    ):
        trained = f"{noise.smoothing} noise for {noise.deformation} at σ = {sigma_text(noise.sigma)}"
        say(f"The model was trained on {trained}, and this noise differs. The proof holds; the radii may be smaller.")


def print_records(lines: Iterable[dict[str, Any]]) -> None:
    sys.stdout.writelines(f"{json.dumps(record)}\n" for record in lines)
    sys.stdout.flush()


def run(job: Job, given: Given) -> Results:
    """JSON is printed as it comes; for a stored run it waits, so that resumed objects are in their place."""

    def stream(piece: Piece, rows: list[Row]) -> None:
        print_records(records(StoredJob(job.settings, stored_objects(piece.data), pd.DataFrame(rows))))

    streaming = given["as_json"] and not given["out"]
    options = {name: given[name] for name in ("shard", "device", "allow_low_accuracy")}
    results = Results(run_jobs([job], given["out"], on_rows=stream if streaming else None, **options))
    if given["as_json"] and not streaming:
        print_records(results.records())
    return results


def show(table: object) -> None:
    print(printable(str(table)))


def require_accuracy(share: float, least: float | None) -> None:
    if least is not None and share < least:
        say(f"Failed: {share:.1%} of the objects are certified, and --min-accuracy asks for {least:.1%}.")
        raise typer.Exit(1)
