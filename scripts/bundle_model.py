"""Put a trained model in the package, with its card: python scripts/bundle_model.py NAME TRAINED MODELNET40"""

import sys
from dataclasses import asdict, replace
from pathlib import Path

import warpcert as wc
from warpcert.inference import Classifier

TERMS = "Trained on ModelNet40 (Wu et al., CVPR 2015), which is for academic research only."


def flag(name, value):
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name} {value}".removesuffix(".0")


def command_for(network):
    card = network.card
    options = {"architecture": network.architecture, "points": card.points}
    if card.noise:
        options |= {
            "deformation": card.noise.deformation,
            "sigma": "+".join(f"{sigma:g}" for sigma in card.noise.sigma),
        }
        if card.noise.whole_scan:
            options["whole_scan"] = True
    options |= {
        name: card.training[name]
        for name, usual in asdict(wc.Recipe()).items()
        if card.training.get(name, usual) != usual
    }
    return " ".join(["warpcert train modelnet40", *map(flag, options, options.values())])


name, trained, modelnet = sys.argv[1:]
path = Path(wc.__file__).parent / "checkpoints" / "bundled" / f"{name}.safetensors"
wc.save_model(wc.load_model(trained), path, half=True)
# The rounded weights are the model from here on, so they are what is measured.
network = wc.load_model(path)
data = wc.load_dataset(modelnet, "test", network.card.points)
correct = int((Classifier(network)(data.points) == data.labels).sum())
facts = {"command": command_for(network), "test_accuracy": correct / len(data), "terms": TERMS}
network.card = replace(network.card, training=network.card.training | facts)
wc.save_model(network, path, half=True)
print(f"| `{name}` | {facts['test_accuracy']:.1%} | `{facts['command']}` |")
