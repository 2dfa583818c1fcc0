from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from warpcert.cli import options, output
from warpcert.cli.groups import IfGiven
from warpcert.errors import Mismatch

if TYPE_CHECKING:
    from warpcert.specs import DataSpec, ModelSpec

_MOST_SHOWN = 50


def audit(
    run: Annotated[Path, Argument(metavar="RUN", help="A stored run, or a folder of them.")],
    data: Annotated["DataSpec | None", IfGiven(options.data_spec)],
    model: Annotated["ModelSpec | None", IfGiven(options.model_spec)],
    sample: Annotated[int, Option(help="With --model, how many objects of each job to repeat.")] = 8,
    seed: Annotated[int, Option(help="Chooses those objects.")] = 0,
    deformation: Annotated[str | None, Option(help="The run's own deformation, as package.module:name.")] = None,
    as_json: options.Json = False,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
) -> None:
    """Recompute a run's radii from its votes; with --model, repeat a sample of it.

    INPUT is needed only to repeat whole scans that are too large for a run to keep.
    """
    from warpcert.inference import Classifier
    from warpcert.tasks.audit import audit_run
    from warpcert.tasks.restoring import Given

    classifier = Classifier(model.load(), device, batch_size) if model else None
    findings = audit_run(run, classifier, Given.of(data, deformation), sample, seed)
    mismatches = findings.mismatches
    if as_json:
        output.print_records([asdict(findings)])
    else:
        lines = [f"checked: {line}" for line in findings.checked] + [
            f"not checked: {line}" for line in findings.unchecked
        ]
        lines += [f"MISMATCH: {line}" for line in mismatches[:_MOST_SHOWN]] or ["No mismatch."]
        if mismatches[_MOST_SHOWN:]:
            lines.append(f"And {len(mismatches) - _MOST_SHOWN:,} more; --json lists them all.")
        output.show("\n".join(" ".join(line.split()) for line in lines))
    if mismatches:
        raise Mismatch(f"{run} has {len(mismatches):,} mismatch{'es' if mismatches[1:] else ''}. {mismatches[0]}")
