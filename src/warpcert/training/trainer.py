"""The loop: epochs of steps on clean clouds, or on the noise that a smoothing certifies with."""

import hashlib
import io
import logging
import math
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
from warpcert.deformations.normals import carried
from warpcert.errors import WarpcertError, blame
from warpcert.inference import Classifier
from warpcert.models import Network, model_hash
from warpcert.models.network import UNIT_OBJECTS, TrainingNoise
from warpcert.ops.devices import reduced_dtype
from warpcert.progress import Progress
from warpcert.smoothing.smoothing import Smoothing
from warpcert.smoothing.source import Source
from warpcert.storage import write_atomically
from warpcert.training.losses import training_loss
from warpcert.training.optimiser import Optimiser
from warpcert.training.recipe import Recipe

log = logging.getLogger(__name__)
_WARM_UP = 0.05
_SHIFT = 0.03
_STEPS_TO_SETTLE, _SETTLING_BATCHES = 40, 12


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
        self.scans = Source(data.clouds, smoothing, device) if smoothing and smoothing.whole_scan else None
        noise = _training_noise(smoothing, data) if smoothing else None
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
                log.info(f"Epoch {epoch + 1}/{epochs}: loss {float(total) / steps:.3f}{shown}")
        # A small dataset's last epoch is too short for batch norm's running statistics to catch up with the weights.
        if steps < _STEPS_TO_SETTLE:
            generator = self._seeded(epochs + 1)
            update_bn((self._random_batch(generator) for _ in range(_SETTLING_BATCHES)), self.network)
        self.network.card = replace(self.network.card, training=self.record | self.validate())

    def _random_batch(self, generator: np.random.Generator) -> Tensor:
        return self._inputs(generator.permutation(self.trained_on)[: self.recipe.batch_size], generator)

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
            noisy = self.scans.noisy(self.held_out, draws) if self.scans else self.smoothing.apply(clouds, draws)
            versions["noisy_validation_accuracy"] = noisy
        classify, labels = Classifier(self.network, self.device), self.labels[self.held_out].cpu().numpy()
        return {name: float(np.mean(classify(version) == labels)) for name, version in versions.items()}

    def _sampled(self, clouds: Tensor) -> Tensor:
        if clouds.shape[1] == self.points:
            return clouds
        return ops.gather(clouds, ops.farthest_points(clouds[..., :3].contiguous(), self.points))

    def _inputs(self, objects: np.ndarray, generator: np.random.Generator) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            if self.scans:  # The very sampler that certifies. A shift in the scan's units would mean nothing.
                draws = self.scans.smoothing.draw(generator, len(objects))
                clouds = self._augmented(self.scans.clean(objects, draws.keys), shift=0.0)
                return self.scans.smoothing.apply(clouds, draws).to(self.device)
            some = generator.permutation(self.clouds.shape[1])[: 4 * self.points]
            clouds = self._augmented(self._sampled(self.clouds[objects][:, some]), _SHIFT)
            if self.smoothing:
                clouds = self.smoothing.apply(clouds, self.smoothing.draw(generator, len(clouds)))
            return clouds

    def _augmented(self, clouds: Tensor, shift: float) -> Tensor:
        factors, shifts = torch.ones(len(clouds), 1, 3, device=clouds.device), torch.zeros(())
        if self.recipe.mirror:
            factors[..., :2] = 2 * torch.randint(2, (len(clouds), 1, 2), device=clouds.device) - 1
        if self.recipe.stretch:
            stretches, shifts = 2 * torch.rand(2, len(clouds), 1, 3, device=clouds.device) - 1
            factors = factors * (self.recipe.stretch * stretches).exp()
        features = self.network.card.features
        return carried(clouds, features, lambda points: points * factors + shift * shifts, affine=True, per_point=False)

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
