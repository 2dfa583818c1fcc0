"""Upper bounds on robustness. A search proposes a change, and only the classifier itself confirms it."""

from warpcert.attacks.attacker import Attack, Attacker, Claim, attack

__all__ = ["Attack", "Attacker", "Claim", "attack"]
