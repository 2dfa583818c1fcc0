"""Architectures, the wrapper around a user's own module, and what identifies a network."""

from warpcert.models.architectures import ARCHITECTURES
from warpcert.models.foreign import as_network
from warpcert.models.identity import model_hash
from warpcert.models.network import Card, Network

__all__ = ["ARCHITECTURES", "Card", "Network", "as_network", "model_hash"]
