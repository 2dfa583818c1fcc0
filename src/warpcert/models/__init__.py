"""Architectures, checkpoints, and the plan that runs them fast."""

from warpcert.models.checkpoints import ARCHITECTURES, BUNDLED, load_model, model_hash, save_model
from warpcert.models.foreign import as_network
from warpcert.models.network import Card, Network

__all__ = ["ARCHITECTURES", "BUNDLED", "Card", "Network", "as_network", "load_model", "model_hash", "save_model"]
