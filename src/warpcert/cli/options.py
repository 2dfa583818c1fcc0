"""The options that several commands share, and the values that they are gathered into."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from warpcert.cli.groups import Gathered

if TYPE_CHECKING:
    from warpcert.specs import DataSpec, ModelSpec
    from warpcert.study.runner import Execution

in_model = partial(Option, rich_help_panel="Model")
in_data = partial(Option, rich_help_panel="Data")
in_voting = partial(Option, rich_help_panel="Voting")
in_hardware = partial(Option, rich_help_panel="Hardware")
in_scans = partial(Option, rich_help_panel="Whole scans")
in_results = partial(Option, rich_help_panel="Results")

Runs = Annotated[list[Path], Argument(metavar="RUN...", help="Stored runs, their shards, or 3DeformRS result files.")]
Deformation = Annotated[
    str | None, Option(help="Such as rotation-z, twisting+tapering or package.module:name. Default: the model's own.")
]
Protocol = Annotated[str, in_voting(help="default (the input guarantee) or paper (3DeformRS's noise, bound and grid).")]
WholeScan = Annotated[
    bool | None,
    in_scans(
        "--whole-scan/--no-whole-scan",
        help="Sample and normalise inside the classifier, so that the proof is about the raw scan. "
        "Default: as the model was trained.",
    ),
]
Units = Annotated[
    str | None, in_scans(help="The scans' unit: m, cm, mm, um, km, in or ft. Lengths may then be like 2cm.")
]
Samples = Annotated[int, in_voting(help="Noisy copies that vote.")]
Alpha = Annotated[float, in_voting(help="The chance, at most, that an answer is wrong.")]
Device = Annotated[str | None, in_hardware(help="cpu, cuda or cuda:N. Default: the GPUs, if there are any.")]
BatchSize = Annotated[int | None, in_hardware(help="Clouds evaluated at once. It changes no draw.")]
Precision = Annotated[
    str, in_hardware(help="auto, bfloat16 or float16 for a fast path under audit; float32 for the plain network alone.")
]
Shard = Annotated[
    str | None, in_hardware(metavar="I/N", help="Do part I of N, into a file of its own. I runs from 0 or from 1.")
]
Json = Annotated[bool, in_results("--json", help="Print one JSON object a line.")]
AllowLowAccuracy = Annotated[
    bool, in_results("--allow-low-accuracy", help="Go on even if clean accuracy is near chance.")
]
MinAccuracy = Annotated[
    float | None,
    in_results(min=0, max=1, help="Exit with 1 if a smaller share of the objects is certified, as in 0.8."),
]
TrustModel = Annotated[
    bool, in_model("--trust-model", help="Load a TorchScript or .pt2 file, though it can run any code.")
]


def model_spec(
    model: Annotated[
        str, in_model(help="A checkpoint, an ONNX file, a bundled model's name, or package.module:factory.")
    ],
    weights: Annotated[str | None, in_model(help="Weights for a package.module:factory model.")] = None,
    points: Annotated[int | None, in_model(help="Points to a cloud. Default: the model's.")] = None,
    model_up: Annotated[
        str | None, in_model(help="The up axis that the model was trained with, if not its project's default.")
    ] = None,
    classes: Annotated[
        str | None, in_model(help="The model's class names in order: a file with one to a line, or a,b,c.")
    ] = None,
    k: Annotated[
        int | None, in_model("--k", help="Neighbours, for a DGCNN or CurveNet not trained with the default.")
    ] = None,
    pooling: Annotated[str | None, in_model(help="max or mean, for a PointNet checkpoint that does not say.")] = None,
    features: Annotated[
        str | None, in_model(help="What it takes after x, y and z, in order: any of normals,colours,intensity.")
    ] = None,
    trust_model: TrustModel = False,
) -> "ModelSpec":
    from warpcert.data.classes import class_names
    from warpcert.specs import ModelSpec

    return ModelSpec(
        model, weights, points, model_up, class_names(classes), k, pooling, trust=trust_model, features=features
    )


def data_spec(
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Cloud or mesh files, a dataset's file or folder, or modelnet40.")
    ],
    split: Annotated[str, in_data(help="train, test or val, where the dataset has splits.")] = "test",
    variant: Annotated[str | None, in_data(help="Which part of a dataset, such as pb_t50_rs or modelnet10.")] = None,
    limit: Annotated[int | None, in_data(help="Take only the first K objects.")] = None,
    stratified: Annotated[
        bool, in_data("--stratified", help="Make --limit a seeded sample in the classes' proportions.")
    ] = False,
    up: Annotated[
        str | None, in_data(help="The data's up axis: x, y, z, -x, -y or -z. Default: the dataset's, else z.")
    ] = None,
    normalize: Annotated[bool, in_data(help="Centre each cloud and scale it to unit size.")] = True,
    columns: Annotated[
        str | None,
        in_data(metavar="X,Y,Z", help="Which columns of a table are x, y and z: names, or positions from 1."),
    ] = None,
    seed: Annotated[int, in_data(help="Seeds the choice of points, and all noise but that of predict.")] = 0,
) -> "DataSpec":
    from warpcert.specs import DataSpec

    return DataSpec(list(inputs), split, variant, limit, stratified, up, normalize, columns, seed)


def execution(
    out: Annotated[
        Path | None, in_results(metavar="RUN", help="Store the results here; the same command resumes.")
    ] = None,
    shard: Shard = None,
    device: Device = None,
    allow_low_accuracy: AllowLowAccuracy = False,
) -> "Execution":
    from warpcert.study.runner import Execution

    return Execution(out, shard, device, allow_low_accuracy=allow_low_accuracy)


Model = Annotated["ModelSpec", Gathered(model_spec)]
Data = Annotated["DataSpec", Gathered(data_spec)]
Where = Annotated["Execution", Gathered(execution)]
