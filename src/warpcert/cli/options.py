"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Inputs = Annotated[
    list[str], Argument(metavar="INPUT...", help="Cloud or mesh files, a dataset's file or folder, or modelnet40.")
]
Runs = Annotated[list[Path], Argument(metavar="RUN...", help="Stored runs, their shards, or 3DeformRS result files.")]
Model = Annotated[str, Option(help="A checkpoint, a bundled model's name, or package.module:factory.")]
Weights = Annotated[str | None, Option(help="Weights for a package.module:factory model.")]
ModelUp = Annotated[
    str | None, Option(help="The up axis that the model was trained with, if not its project's default.")
]
Classes = Annotated[str | None, Option(help="The model's class names in order: a file with one to a line, or a,b,c.")]
Neighbours = Annotated[
    int | None, Option("--k", help="Neighbours, for a DGCNN or CurveNet not trained with the default.")
]
Pooling = Annotated[str | None, Option(help="max or mean, for a PointNet checkpoint that does not say.")]
Deformation = Annotated[
    str | None, Option(help="Such as rotation-z, twisting+tapering or package.module:name. Default: the model's own.")
]
Protocol = Annotated[str, Option(help="default (the input guarantee) or paper (3DeformRS's noise, bound and grid).")]
Points = Annotated[int | None, Option(help="Points to a cloud. Default: the model's.")]
Split = Annotated[str, Option(help="train, test or val, where the dataset has splits.")]
Variant = Annotated[str | None, Option(help="Which part of a dataset, such as pb_t50_rs or modelnet10.")]
Limit = Annotated[int | None, Option(help="Take only the first K objects.")]
Stratified = Annotated[bool, Option("--stratified", help="Make --limit a seeded sample in the classes' proportions.")]
Up = Annotated[str | None, Option(help="The data's up axis: x, y, z, -x, -y or -z. Default: the dataset's, else z.")]
Normalize = Annotated[bool, Option(help="Centre each cloud and scale it to unit size.")]
Samples = Annotated[int, Option(help="Noisy copies that vote.")]
Alpha = Annotated[float, Option(help="The chance, at most, that an answer is wrong.")]
Seed = Annotated[int, Option(help="Seeds the noise and the choice of points.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: the GPUs, if there are any.")]
BatchSize = Annotated[int | None, Option(help="Clouds evaluated at once. It changes no draw.")]
Precision = Annotated[str, Option(help="auto, float32, bfloat16 or float16. Near ties are always redone in float32.")]
Shard = Annotated[
    str | None, Option(metavar="I/N", help="Do part I of N, into a file of its own. I runs from 0 or from 1.")
]
Out = Annotated[Path | None, Option(metavar="RUN", help="Store the results here; the same command resumes.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object a line.")]
AllowLowAccuracy = Annotated[bool, Option("--allow-low-accuracy", help="Go on even if clean accuracy is near chance.")]
MinAccuracy = Annotated[
    float | None, Option(min=0, max=1, help="Exit with 1 if a smaller share of the objects is certified, as in 0.8.")
]
