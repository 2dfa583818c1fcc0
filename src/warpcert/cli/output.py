"""Results go to standard output, as tables or as JSON."""

import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from warpcert.errors import Mismatch
from warpcert.progress import printable

if TYPE_CHECKING:
    from warpcert.report import Results
    from warpcert.study.jobs import Job
    from warpcert.study.runner import Execution


class LowAccuracy(Exception):
    """The one cause of exit code 1."""


def show(table: object) -> None:
    print(printable(str(table)), flush=True)


def print_records(records: Iterable[dict[str, Any]]) -> None:
    sys.stdout.writelines(f"{json.dumps(record)}\n" for record in records)
    sys.stdout.flush()


def run(job: "Job | list[Job]", execution: "Execution", as_json: bool) -> "Results":
    """JSON is printed as it comes; for a stored run it waits, so that resumed objects are in their place."""
    from warpcert.report import Results
    from warpcert.study.runner import run_jobs

    jobs, streaming = job if isinstance(job, list) else [job], as_json and not execution.out
    results = Results(run_jobs(jobs, execution, (lambda part: print_records(part.records())) if streaming else None))
    if as_json and not streaming:
        print_records(results.records())
    return results


def require_unbroken(results: "Results") -> None:
    if broken := results.broken:
        raise Mismatch(f"{len(broken):,} of the run's results {'are' if broken[1:] else 'is'} BROKEN. {broken[0]}")


def require_accuracy(share: float, least: float | None) -> None:
    if least is not None and share < least:
        raise LowAccuracy(f"{share:.2%} of the objects are certified, and --min-accuracy asks for {least:.2%}.")
