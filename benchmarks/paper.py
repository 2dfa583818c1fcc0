"""python -m benchmarks.paper RUN [--figures FOLDER]: 3DeformRS's claims, from a run of examples/reproduction.toml."""

import argparse
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

import warpcert as wc
from benchmarks.common import show
from warpcert.report.figures import save_figure
from warpcert.report.results import Results
from warpcert.report.series import share_reaching

PUBLISHED, UNTURNED = "published PointNet", "unturned PointNet"
POINTNETS = (PUBLISHED, "PointNet", UNTURNED)
OTHERS = ("PointNet++", "DGCNN", "CurveNet")
_POINTNET_LEADS = ("rotation-z", "twisting")
_POINTNET_TRAILS = ("rotation-xz", "rotation-xyz", "translation", "shearing", "tapering", "affine-nt", "affine")


def claims(pointnet):
    """The paper's rankings: a deformation, the words, and the pairs in which the first model has the larger ACR."""
    for deformation in _POINTNET_LEADS:
        yield deformation, "PointNet is first", [(pointnet, other) for other in OTHERS]
    for deformation in _POINTNET_TRAILS:
        yield deformation, "PointNet is last", [(other, pointnet) for other in OTHERS]
    yield "rotation-xz", "CurveNet is first", [("CurveNet", other) for other in (pointnet, *OTHERS[:2])]
    for pair in pairwise(("DGCNN", pointnet, "CurveNet", "PointNet++")):
        yield "gaussian-noise", " over ".join(pair).replace(pointnet, "PointNet"), [pair]


def interval(difference):
    return "{:+.3f} ({:+.3f}, {:+.3f})".format(*difference)


def judged(sweeps, pairs):
    """A claim holds if every pair's interval is above zero, and fails if one is below. The narrowest lead is shown."""
    differences = [sweeps[first].acr_minus(sweeps[second]) for first, second in pairs]
    holds, fails = all(own.low > 0 for own in differences), any(own.high < 0 for own in differences)
    return f"{'**yes**' if holds else '**no**' if fails else 'open'} {interval(min(differences))}"


def like_for_like(results):
    """The six models, on the objects that all of them have."""
    usual = next(job.settings for job in results.jobs if job.settings.labels.model in OTHERS)

    def cut(job):
        labels = replace(job.settings.labels, dataset=usual.labels.dataset, alphas=())
        settings = replace(job.settings, labels=labels, objects=usual.objects)
        return replace(job, settings=settings, rows=job.rows[job.rows["object"] < usual.objects])

    return Results(cut(job) for job in results.jobs if job.settings.points in (1024, usual.points))


def by_deformation(results):
    sweeps = {}
    for sweep in results.sweeps:
        sweeps.setdefault(sweep.settings.deformation, {})[sweep.settings.labels.model] = sweep
    return sweeps


def published(sweeps):
    yield "deformation", "ACR", "95% interval"
    for (deformation, points), sweep in sweeps.items():
        if points == 1024:
            yield deformation, f"{sweep.acr:.3f}", "{:.3f}–{:.3f}".format(*sweep.acr_interval)


def ablations(sweeps):
    usual = sweeps["rotation-xz", 1024]
    variants = {f"α = {alpha:g}": usual.at_alpha(alpha) for alpha in (1e-2, 1e-4, 1e-5)}
    variants |= {f"{points} points": sweeps["rotation-xz", points] for points in (256, 64, 16)}
    yield "rotation-xz", "ACR", "minus that at 1024 points and α = 0.001"
    for name, sweep in variants.items():
        yield name, f"{sweep.acr:.3f}", interval(sweep.acr_minus(usual))


def kept(sweeps):
    """At each angle's best σ."""
    yield "64 points", "correct objects", "of those, certified"
    for deformation, degrees in (("rotation-z", 170), *(("rotation-x", degrees) for degrees in (1, 5, 10, 15))):
        sweep = sweeps[deformation, 64]
        radii = sweep.radii[sweep.clean_correct]
        yield f"{deformation} ±{degrees}°", len(radii), f"{share_reaching(radii, np.radians([degrees])).max():.1%}"


def areas(sweeps):
    """The order is that of the four bundled networks, with > where the paired interval leaves out zero."""
    yield "deformation", *POINTNETS, *OTHERS, "order"
    for deformation, own in sweeps.items():
        order = sorted(("PointNet", *OTHERS), key=lambda name: -own[name].acr)
        steps = (f" {'>' if own[a].acr_minus(own[b]).low > 0 else '≈'} {b}" for a, b in pairwise(order))
        yield deformation, *(f"{own[name].acr:.3f}" for name in (*POINTNETS, *OTHERS)), order[0] + "".join(steps)


def verdicts(sweeps):
    yield "deformation", "claim", *(f"with the {name}" for name in POINTNETS)
    for versions in zip(*map(claims, POINTNETS)):
        deformation, words, _ = versions[0]
        yield deformation, words, *(judged(sweeps[deformation], pairs) for _, _, pairs in versions)


def augmentation(sweeps):
    yield "deformation", "PointNet minus the unturned one"
    for deformation, own in sweeps.items():
        yield deformation, interval(own["PointNet"].acr_minus(own[UNTURNED]))


def save_figures(results, names, folder):
    """`names` gives a file's name to the report's figure whose own name has that start and end."""
    plots = results.plots()
    for name, (start, end) in names.items():
        figure = next(own for title, own in plots.items() if title.startswith(start) and title.endswith(end))
        save_figure(figure, folder / f"{name}.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--figures", type=Path, help="a folder for the figures, such as docs/images")
    arguments = parser.parse_args()
    results = wc.load_results(arguments.run)
    if results.missing:
        parser.error(f"the run is not finished: {results.missing[0]}")
    alone = Results(job for job in results.jobs if job.settings.labels.model == PUBLISHED)
    compared = like_for_like(results)
    by_size = {(sweep.settings.deformation, sweep.settings.points): sweep for sweep in alone.sweeps}
    rivals = by_deformation(compared)
    for table in (published, ablations, kept):
        show(table(by_size))
    for table in (areas, verdicts, augmentation):
        show(table(rivals))
    if arguments.figures:
        names = {"alpha": ("alpha", ""), "points": ("points", "rotation-xz"), "exact": ("envelopes", "rotation-x")}
        save_figures(alone, names, arguments.figures)
        names = {f"envelopes-{name}": ("envelopes", name) for name in rivals}
        save_figures(compared, names, arguments.figures)


if __name__ == "__main__":
    main()
