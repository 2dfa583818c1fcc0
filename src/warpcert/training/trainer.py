"""The loop: epochs of steps on clean clouds, or on the noise that a smoothing certifies with."""

import hashlib
import io
import logging
import math
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn

from warpcert import ops
from warpcert.data.dataset import Dataset
from warpcert.data.loading import choose_objects
from warpcert.errors import WarpcertError, blame
from warpcert.inference import Classifier
from warpcert.models import Network, model_hash
from warpcert.models.architectures import alterations
from warpcert.models.network import UNIT_OBJECTS, TrainingNoise
from warpcert.ops.devices import reduced_dtype
from warpcert.progress import Progress
from warpcert.smoothing.smoothing import Smoothing
from warpcert.storage import write_atomically
from warpcert.training.examples import Examples
from warpcert.training.losses import training_loss
from warpcert.training.optimiser import Optimiser
from warpcert.training.recipe import Recipe
from warpcert.training.replay import Replayed

log = logging.getLogger(__name__)
_WARM_UP = 0.05
#: On a GPU, an epoch can be quicker than a save.
_SECONDS_BETWEEN_SAVES = 2.0
_STEPS_TO_SETTLE, _SETTLING_BATCHES = 40, 12


def held_out(data: Dataset, recipe: Recipe) -> list[int]:
    """The objects that are kept for validation, with the classes in proportion."""
    count = math.floor(recipe.validation * len(data))
    return choose_objects(data.labels, count, True, recipe.seed) if count else []


class Trainer:
    def __init__(
        self, network: Network, data: Dataset, smoothing: Smoothing | None, recipe: Recipe, device: torch.device
    ) -> None:
        self.network, self.recipe, self.device = network, recipe, device
        self.examples = Examples(data, network.card.points or data.size, smoothing, recipe, device)
        self.held_out = np.array(held_out(data, recipe), np.int64)
        self.trained_on = np.setdiff1d(np.arange(len(data)), self.held_out)
        # Small datasets get small batches, so that an epoch still has several steps.
        self.batch_size = max(2, min(recipe.batch_size, len(self.trained_on) // 8))
        self.steps, self.copies = len(self.trained_on) // self.batch_size, 2 if recipe.consistency else 1
        fast = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else reduced_dtype(device) is not None
        self.dtype = torch.bfloat16 if fast and recipe.mixed_precision else torch.float32
        self.optimiser = Optimiser(network, self.dtype)
        # A user's module may branch on its data, which a recording would not follow.
        self.step = Replayed(self._step, device) if device.type == "cuda" and not alterations(network) else self._step
        noise = _training_noise(smoothing, data) if smoothing else None
        self.record: dict[str, Any] = {"dataset": data.name, **asdict(recipe)}
        network.card = replace(network.card, noise=noise, training=None)
        identity = (model_hash(network), data.fingerprint, network.card, recipe)
        self.identity = hashlib.sha256(repr(identity).encode()).hexdigest()

    def run(self, resume: Path | None) -> None:
        first = self._restore(resume) if resume and resume.exists() else self._begin(resume)
        epochs, saved = self.recipe.epochs, time.monotonic()
        with Progress("Training", (epochs - first) * self.steps) as progress:
            for epoch in range(first, epochs):
                loss = self._epoch(epoch, progress)
                if not math.isfinite(loss):
                    raise WarpcertError(f"the loss became NaN in epoch {epoch + 1}; lower the learning rate or σ")
                left = epochs - epoch - 1
                if not left:
                    self._settle_norms()
                elif time.monotonic() - saved >= _SECONDS_BETWEEN_SAVES:
                    self._save(resume, epoch + 1)
                    saved = time.monotonic()
                scores = self.validate() if left % max(1, epochs // 10) == 0 else {}
                shown = "".join(f", {name.replace('_', ' ')} {score:.1%}" for name, score in scores.items())
                log.info(f"Epoch {epoch + 1}/{epochs}: loss {loss:.3f}{shown}")
        self.network.card = replace(self.network.card, training=self.record | scores)

    def _settle_norms(self) -> None:
        """A small dataset's last epoch is too short for batch norm's statistics to catch up with the weights."""
        if self.steps < _STEPS_TO_SETTLE:
            generator = self._seeded(self.recipe.epochs + 1)
            update_bn((self._random_batch(generator) for _ in range(_SETTLING_BATCHES)), self.network)

    def _random_batch(self, generator: np.random.Generator) -> Tensor:
        objects = generator.permutation(self.trained_on)[None, : self.recipe.batch_size]
        return next(self.examples.batches(objects, generator))[0]

    def _epoch(self, epoch: int, progress: Progress) -> float:
        """Returns the mean loss."""
        generator, steps = self._seeded(epoch + 1), self.steps
        objects = generator.permutation(self.trained_on)[: steps * self.batch_size].reshape(steps, -1)
        done = (epoch + (torch.arange(steps) + 0.5) / steps) / self.recipe.epochs
        rates = self.recipe.learning_rate * torch.minimum(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
        batches, total = (
            self.examples.batches(np.tile(objects, self.copies), generator),
            torch.zeros((), device=self.device),
        )
        self.network.train()
        for batch, rate in zip(batches, rates.to(self.device)):
            total += self.step(*batch, rate)
            progress.advance()
        return float(total) / steps

    def _step(self, clouds: Tensor, labels: Tensor, rate: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            logits = self.network(clouds)
        loss = training_loss(logits.float(), labels, self.copies, self.recipe.consistency)
        loss.backward()
        self.optimiser.step(rate)
        return loss.detach()

    def validate(self) -> dict[str, float]:
        if not len(self.held_out):
            return {}
        versions = self.examples.plain(self.held_out, np.random.default_rng(self.recipe.seed))
        classify, labels = Classifier(self.network, self.device), self.examples.labels[self.held_out].cpu().numpy()
        return {f"{name}_accuracy": float(np.mean(classify(clouds) == labels)) for name, clouds in versions.items()}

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
            with torch.no_grad():
                self.network.eval()(self._random_batch(self._seeded(0)))
            for hook in hooks:
                hook.remove()
        self._save(resume, 0)  # An unwritable place shows now, not after an epoch.
        return 0

    def _save(self, resume: Path | None, epochs: int) -> None:
        if resume:
            state = {"network": self.network.state_dict(), "optimiser": self.optimiser.state_dict()}
            content = io.BytesIO()  # Writing to a file itself, PyTorch reports a full disk as its own failure.
            torch.save({"identity": self.identity, "epochs": epochs, **state}, content)
            with write_atomically(resume) as file:
                file.write(content.getbuffer())

    def _restore(self, resume: Path) -> int:
        with blame(resume):
            saved = torch.load(resume, map_location=self.device, weights_only=True)
            if saved["identity"] != self.identity:
                raise WarpcertError(
                    "it is from training with other data or settings; delete it or choose another output"
                )
        self.network.load_state_dict(saved["network"])
        self.optimiser.load_state_dict(saved["optimiser"])
        log.info(f"Resuming after epoch {saved['epochs']}")
        return saved["epochs"]


def _training_noise(smoothing: Smoothing, data: Dataset) -> TrainingNoise:
    whole_scan, units = smoothing.whole_scan is not None, smoothing.units
    if whole_scan and not units and all(0.8 < cloud.frame.scale < 1.2 for cloud in data.clouds):
        units = UNIT_OBJECTS
    return TrainingNoise(smoothing.deformation.name, smoothing.name, smoothing.sigmas, whole_scan, units)


def _restate(norm: Any, inputs: tuple[Tensor]) -> None:
    variance, mean = torch.var_mean(inputs[0], 0, correction=0)
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    norm.bias += scale * (mean - norm.running_mean)
    norm.weight.copy_(scale * (variance + norm.eps).sqrt())
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
