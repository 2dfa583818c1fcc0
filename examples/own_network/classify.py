"""The deployed side: python classify.py SCAN.npy. It needs onnxruntime and NumPy, and no warpcert."""

import json
import sys

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("classifier.onnx")
settings = json.loads(session.get_modelmeta().custom_metadata_map["warpcert"])

# Fresh for every scan, from the operating system's entropy: whoever knew these numbers could aim at them.
random = np.random.default_rng().random(settings["random_shape"])
prediction, votes = session.run(None, {"scan": np.load(sys.argv[1]).astype(np.float64), "random": random})
print("abstains" if prediction < 0 else settings["classes"][prediction], f"({votes.max()} of {votes.sum()} votes)")
