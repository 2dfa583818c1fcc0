"""Training on clean clouds, or on the noise that a smoothing certifies with."""

import copy
import hashlib
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from warpcert import ops
from warpcert.data import Dataset
from warpcert.data.files import blame
from warpcert.data.loading import choose_objects
from warpcert.errors import WarpcertError, look_up, require_between
from warpcert.models import ARCHITECTURES, Network, as_network, model_hash, save_model
from warpcert.models.inference import Classifier
from warpcert.models.network import TrainingNoise
from warpcert.ops.devices import choose_device, reduced_dtype
from warpcert.progress import Progress, say
from warpcert.smoothing import Smoothing
from warpcert.storage import write_atomically
from warpcert.training.losses import training_loss
from warpcert.training.optimiser import Optimiser

_WARM_UP = 0.05
_SHIFT = 0.03
_SETTLING_STEPS = 40


@dataclass(frozen=True)
class Recipe:
    epochs: int = 30
    batch_size: int = 128
    learning_rate: float = 0.008
    #: The weight of the consistency loss. Above 0, each object is seen under two draws of the noise.
    consistency: float = 0.0
    #: Each axis is scaled at random by up to this much, as a logarithm. Zero also turns off the small random shift.
    stretch: float = 0.08
    #: Also mirror x and y at random, for classes that do not depend on handedness or on which way an object faces.
    mirror: bool = False
    #: The share of the objects that is held out.
    validation: float = 0.05
    mixed_precision: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        limits = {"epochs": (1, 10**6), "batch_size": (2, 2**20), "learning_rate": (1e-9, 1), "consistency": (0, 1000)}
        for name, (low, high) in {**limits, "stretch": (0, 1), "validation": (0, 0.5), "seed": (0, 2**63)}.items():
            require_between(name, getattr(self, name), low, high)


def train(
    model: str | nn.Module,
    data: Dataset,
    smoothing: Smoothing | None = None,
    *,
    points: int | None = None,
    recipe: Recipe | None = None,
    out: str | Path | None = None,
    device: str | torch.device | None = None,
) -> Network:
    """Train a new network of the named architecture, or a copy of `model`, and return it with its card.

    Each step samples `points` afresh from the dataset's clouds. With `out`, the result is saved there, and the same
    call resumes from the last finished epoch.
    """
    recipe, device = recipe or Recipe(), choose_device(device)
    if not data.labelled or len(set(data.labels)) < 2:
        raise WarpcertError("training needs labelled objects of at least two classes")
    if recipe.consistency and smoothing is None:
        raise WarpcertError("the consistency loss compares draws of a noise; give a deformation and a σ")
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(recipe.seed)
        network, data = _starting_point(model, data, points)
        trainer = Trainer(network.to(device), data, smoothing, recipe, device)
        resume = Path(f"{out}.resume") if out else None
        trainer.run(resume)
    if out and resume:
        save_model(network, out)
        resume.unlink()
    return network.cpu().eval()


def _starting_point(model: str | nn.Module, data: Dataset, points: int | None) -> tuple[Network, Dataset]:
    classes = len(data.classes) if data.classes else max(label or 0 for label in data.labels) + 1
    if isinstance(model, str):
        require_between("points", points or data.size, 8, data.size)
        require_between("the number of classes", classes, 2, 100_000)
        network = look_up("architecture", model, ARCHITECTURES).for_training(classes, points or data.size)
    else:
        network = copy.deepcopy(as_network(model)).float().requires_grad_()
    size = points or min(network.card.points or data.size, data.size)
    require_between("points", size, 8, data.size)
    outputs = Classifier(network, "cpu", precision="float32").classes(size)
    try:
        data = data.adapted(network.card.normalization, network.card.classes)
    except WarpcertError:  # Other classes altogether: keep the features, learn new logits.
        if network.architecture == "foreign":
            raise
        network, outputs = _with_new_logits(network, classes), classes
        data = data.adapted(network.card.normalization, None)
    if max(label or 0 for label in data.labels) >= outputs or len(data.classes or range(outputs)) != outputs:
        raise WarpcertError(f"the model has {outputs} outputs, and the data has {classes} classes")
    network.card = replace(
        network.card, points=size, normalization=data.normalization, classes=data.classes, layout=None
    )
    return network, data


def _with_new_logits(old: Network, classes: int) -> Network:
    new = type(old)(**{**old.settings, "classes": classes})
    logits = f"head.{len(list(new.get_submodule('head').children())) - 1}."
    new.load_state_dict({name: value for name, value in old.state_dict().items() if not name.startswith(logits)}, False)
    new.card = old.card
    return new


class Trainer:
    def __init__(
        self, network: Network, data: Dataset, smoothing: Smoothing | None, recipe: Recipe, device: torch.device
    ) -> None:
        self.network, self.smoothing, self.recipe, self.device = network, smoothing, recipe, device
        self.points = network.card.points or data.size
        self.clouds, self.labels = data.points.to(device), torch.tensor(data.labels, device=device)
        count = math.floor(recipe.validation * len(data))
        self.held_out = np.array(choose_objects(data.labels, count, True, recipe.seed) if count else [], np.int64)
        self.trained_on = np.setdiff1d(np.arange(len(data)), self.held_out)
        # Small datasets get small batches, so that an epoch still has several steps.
        self.batch_size = max(2, min(recipe.batch_size, len(self.trained_on) // 8))
        fast = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else reduced_dtype(device) is not None
        self.dtype = torch.bfloat16 if fast and recipe.mixed_precision else torch.float32
        self.optimiser = Optimiser(network, self.dtype)
        noise = TrainingNoise(smoothing.deformation.name, smoothing.name, smoothing.sigmas) if smoothing else None
        self.record: dict[str, Any] = {"dataset": data.name, **asdict(recipe)}
        network.card = replace(network.card, noise=noise, training=None)
        identity = (model_hash(network), data.fingerprint, network.card, recipe)
        self.identity = hashlib.sha256(repr(identity).encode()).hexdigest()

    def run(self, resume: Path | None) -> None:
        first = self._restore(resume) if resume and resume.exists() else self._begin(resume)
        epochs, steps = self.recipe.epochs, len(self.trained_on) // self.batch_size
        with Progress("Training", (epochs - first) * steps) as progress:
            for epoch in range(first, epochs):
                generator, total = self._seeded(epoch + 1), torch.zeros((), device=self.device)
                self.network.train()
                batches = generator.permutation(self.trained_on)[: steps * self.batch_size].reshape(steps, -1)
                for step, objects in enumerate(batches):
                    done = (epoch * steps + step + 0.5) / (epochs * steps)
                    total += self.step(objects, generator, min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP)))
                    progress.advance()
                if not total.isfinite():
                    raise WarpcertError(f"the loss became NaN in epoch {epoch + 1}; lower the learning rate or σ")
                self._save(resume, epoch + 1)
                scores = self.validate() if (epochs - epoch - 1) % max(1, epochs // 10) == 0 else {}
                shown = "".join(f", {name.replace('_', ' ')} {score:.1%}" for name, score in scores.items())
                say(f"Epoch {epoch + 1}/{epochs}: loss {float(total) / steps:.3f}{shown}")
        # A small dataset's last epoch is too short for batch norm's running statistics to catch up with the weights.
        generator = self._seeded(epochs + 1)
        for _ in range(_SETTLING_STEPS - steps):
            self._look_at_a_batch(self.network.train(), generator)
        self.network.card = replace(self.network.card, training=self.record | self.validate())

    @torch.no_grad()
    def _look_at_a_batch(self, network: nn.Module, generator: np.random.Generator) -> None:
        network(self._inputs(generator.permutation(self.trained_on)[: self.recipe.batch_size], generator))

    def step(self, objects: np.ndarray, generator: np.random.Generator, rate_share: float) -> Tensor:
        copies = 2 if self.recipe.consistency else 1
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            logits = self.network(self._inputs(np.tile(objects, copies), generator))
        loss = training_loss(
            logits.float().view(copies, len(objects), -1), self.labels[objects], self.recipe.consistency
        )
        loss.backward()
        self.optimiser.step(self.recipe.learning_rate * rate_share)
        return loss.detach()

    def validate(self) -> dict[str, float]:
        if not len(self.held_out):
            return {}
        clouds = self._sampled(self.clouds[self.held_out])
        versions = {"validation_accuracy": clouds}
        if self.smoothing:
            draws = self.smoothing.draw(np.random.default_rng(self.recipe.seed), len(clouds))
            versions["noisy_validation_accuracy"] = self.smoothing.apply(clouds, draws)
        classify, labels = Classifier(self.network, self.device), self.labels[self.held_out]
        return {name: float((classify(version) == labels).double().mean()) for name, version in versions.items()}

    def _sampled(self, clouds: Tensor) -> Tensor:
        return (
            clouds if clouds.shape[1] == self.points else ops.gather(clouds, ops.farthest_points(clouds, self.points))
        )

    def _inputs(self, objects: np.ndarray, generator: np.random.Generator) -> Tensor:
        some = generator.permutation(self.clouds.shape[1])[: 4 * self.points]
        with torch.autocast(self.device.type, enabled=False):
            clouds = self._sampled(self.clouds[objects][:, some])
            if self.recipe.mirror:
                clouds[..., :2] *= 2 * torch.randint(2, (len(clouds), 1, 2), device=self.device) - 1
            if self.recipe.stretch:
                stretch, shift = 2 * torch.rand(2, len(clouds), 1, 3, device=self.device) - 1
                clouds = clouds * (self.recipe.stretch * stretch).exp() + _SHIFT * shift
            return (
                self.smoothing.apply(clouds, self.smoothing.draw(generator, len(clouds))) if self.smoothing else clouds
            )

    def _seeded(self, epoch: int) -> np.random.Generator:
        """Each epoch has a seed of its own, so a resumed run equals an uninterrupted one."""
        generator = np.random.default_rng([self.recipe.seed, epoch])
        torch.manual_seed(int(generator.integers(2**62)))
        return generator

    def _begin(self, resume: Path | None) -> int:
        """Restate our batch norms in this data's statistics, so that fine-tuning starts from the same function."""
        norms = [layer.norm for layer in self.network.modules() if isinstance(layer, ops.Layer) and layer.norm]
        trained = [norm for norm in norms if norm.running_mean is not None and norm.running_mean.any()]
        if trained:
            hooks = [norm.register_forward_pre_hook(_restate) for norm in trained]
            self._look_at_a_batch(self.network.eval(), self._seeded(0))
            for hook in hooks:
                hook.remove()
        self._save(resume, 0)  # An unwritable place shows now, not after an epoch.
        return 0

    def _save(self, resume: Path | None, epochs: int) -> None:
        if resume:
            state = {"network": self.network.state_dict(), "optimiser": self.optimiser.state_dict()}
            with write_atomically(resume) as file:
                torch.save({"identity": self.identity, "epochs": epochs, **state}, file)

    def _restore(self, resume: Path) -> int:
        with blame(resume):
            saved = torch.load(resume, map_location=self.device, weights_only=True)
            if saved["identity"] != self.identity:
                raise WarpcertError(
                    "it is from training with other data or settings; delete it or choose another output"
                )
        self.network.load_state_dict(saved["network"])
        self.optimiser.load_state_dict(saved["optimiser"])
        say(f"Resuming after epoch {saved['epochs']}")
        return saved["epochs"]


def _restate(norm: Any, inputs: tuple[Tensor]) -> None:
    variance, mean = torch.var_mean(inputs[0], 0, correction=0)
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    norm.bias += scale * (mean - norm.running_mean)
    norm.weight.copy_(scale * (variance + norm.eps).sqrt())
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
