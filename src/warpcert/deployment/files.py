"""Exports the poll as ONNX or as a PyTorch program, and runs the file before it is kept."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from warpcert import __version__, assumptions
from warpcert.certification.procedure import Procedure
from warpcert.certification.smoothed import SmoothedClassifier
from warpcert.data.axes import checked_axis, to_z_up
from warpcert.deployment.graph import ABSTAIN, ROUND, Poll, Round
from warpcert.errors import WarpcertError, first_line, look_up, whole_number
from warpcert.storage import MARK, Output

DEPLOYED = Output("a classifier that warpcert deployed", f"{MARK} deploy".encode())
_MAX_SAMPLES = 100_000
Program = Callable[[dict[str, Tensor]], Sequence[Any]]


def deploy(
    smoothed: SmoothedClassifier,
    path: str | Path,
    *,
    up: str = "z",
    samples: int = 1000,
    alpha: float = 0.001,
) -> dict[str, Any]:
    """Write a whole-scan classifier as one self-contained file, and return the settings that are stored in it.

    Args:
        smoothed: With a whole-scan smoothing.
        path: `.onnx` for onnxruntime, or `.pt2` for `torch.export.load`. It replaces only an earlier such file.
        up: The up axis of the scans that the file will get.
        samples: The most draws that it uses, rounded up to a multiple of 8.
        alpha: The chance, at most, that it gives another class than the smoothed classifier's.
    """
    path, smoothing = Path(path), smoothed.smoothing
    serialise = look_up("deployment format", path.suffix.lower(), {".onnx": _as_onnx, ".pt2": _as_pt2})
    DEPLOYED.check(path)
    if not smoothing.whole_scan or not smoothing.whole_scan.points:
        raise WarpcertError("only a whole-scan classifier takes a raw scan; make its smoothing with whole_scan=True")
    points, classifier = smoothing.whole_scan.points, smoothed.classifier
    procedure = Procedure(-(-whole_number("samples", samples, 1, _MAX_SAMPLES) // ROUND) * ROUND, alpha=alpha)
    identity, classes, up = classifier.identity(points), classifier.classes(points), checked_axis(up)
    if classifier.reference.random:
        raise WarpcertError("the model draws random numbers of its own, which a file would freeze; use predict")
    one_round = Round(copy.deepcopy(classifier.network).cpu(), smoothing, points).eval().requires_grad_(False)
    settings = {
        "generator": f"{MARK} deploy",
        "warpcert_version": __version__,
        "model_hash": identity.hash,
        "model_behaviour": identity.behaviour,
        "classes": classifier.card.classes,
        "abstain": ABSTAIN,
        "deformation": smoothing.deformation.name,
        "smoothing": smoothing.name,
        "sigma": smoothing.sigmas,
        **vars(smoothing.whole_scan),
        "up": up,
        "features": smoothing.features,
        "alpha": procedure.alpha,
        "random_shape": (procedure.samples, one_round.width),
    }
    inputs = _example(smoothed, (procedure.samples, one_round.width))
    try:
        with _quietly():
            poll = Poll(_traced(one_round), points, classes, up, smoothing.features, procedure)
            sizes = {name: {0: Dim("points", min=1)} if name == "scan" else None for name in inputs}
            exported = torch.export.export(poll, tuple(inputs.values()), dynamic_shapes=sizes)
            content, program = serialise(exported, list(inputs), json.dumps(settings))
            votes = np.asarray(program(inputs)[1])
    except WarpcertError:
        raise
    except Exception as error:
        raise WarpcertError(f"this network cannot be exported as {path.suffix}: {first_line(error)}") from error
    _check_votes(votes, one_round, inputs, up)
    DEPLOYED.write(path, content)
    return settings


def _example(smoothed: SmoothedClassifier, shape: tuple[int, int]) -> dict[str, Tensor]:
    random = torch.from_numpy(np.random.default_rng(0).random(shape))
    inputs = {"scan": assumptions.probe_clouds(999, 1, smoothed.smoothing.features)[0].double(), "random": random}
    if smoothed.smoothing.needs_frame:
        inputs["frame"] = torch.tensor([0, 0, 0, 1], dtype=torch.float64)
    return inputs


def _traced(one_round: Round) -> torch.nn.Module:
    """As a graph already: a loop's body is traced more strictly than a user's module can be."""
    taken = assumptions.probe_clouds(one_round.points, ROUND, one_round.smoothing.features).double()
    return torch.export.export(one_round, (taken, torch.rand(ROUND, one_round.width, dtype=torch.float64))).module()


def _check_votes(votes: np.ndarray, one_round: Round, inputs: dict[str, Tensor], up: str) -> None:
    """The file must cast the votes that the network itself casts on the same random numbers, near ties aside."""
    scan, random = inputs["scan"], inputs["random"][: votes.sum()]
    taken = to_z_up(scan[(random[:, : one_round.points] * len(scan)).long()], up, one_round.smoothing.features)
    with torch.inference_mode():
        cast = torch.cat([one_round(*pair).argmax(1) for pair in zip(taken.split(ROUND), random.split(ROUND))])
    if not votes.any() or np.abs(np.bincount(cast, minlength=len(votes)) - votes).sum() > 2 * (1 + len(cast) // 200):
        raise WarpcertError("the exported network casts other votes than the network itself, so nothing was written")


def _as_pt2(exported: ExportedProgram, names: list[str], settings: str) -> tuple[bytes, Program]:
    for module in exported.graph_module.modules():  # Stack traces would carry this machine's paths along.
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    exported.example_inputs = None
    content = io.BytesIO()
    torch.export.save(exported, content, extra_files={"warpcert.json": settings})
    module = torch.export.load(io.BytesIO(content.getvalue())).module()
    return content.getvalue(), lambda inputs: module(*inputs.values())


def _as_onnx(exported: ExportedProgram, names: list[str], settings: str) -> tuple[bytes, Program]:
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise WarpcertError("ONNX needs warpcert's onnx extra; install it, or write a .pt2 file") from error
    program = torch.onnx.export(exported, input_names=names, output_names=["prediction", "votes"], verbose=False)
    assert program is not None
    for node in program.model.graph.all_nodes():  # As above.
        node.metadata_props.clear()
    program.model.metadata_props["warpcert"] = settings
    content = program.model_proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # Errors only.
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return content, lambda inputs: session.run(None, {name: value.numpy() for name, value in inputs.items()})


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of much that is no concern of a user's."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        logging.disable(before)
