#!/bin/sh
# Show that a classifier tolerates tilt, a shift, sensor noise and a few stray or missing points, then deploy it.
# Run this in its own folder.
set -e
python make_scans.py
warpcert inspect scans --up y  # Look at inspect.png: the objects should stand upright.

# Train on the very draws that certify. The weights carry their classes, points, noise and units.
warpcert train scans --up y --architecture network:build --whole-scan --units mm --points 96 \
    --deformation rotation-xyz+jitter --sigma 0.1+8mm --epochs 60 --out robust.safetensors

# The proof, and a CI step: it exits with 1 under 90%. safe.csv has a row for each scan, with a column `certified`.
warpcert certify scans --up y --model network:build --weights robust.safetensors \
    --radius 10deg+0.5mm --added 5 --deleted 20 --min-accuracy 0.9 --out run.sqlite
warpcert export run.sqlite --out safe.csv

# The classifier that was certified, on a new scan: here, and then with only onnxruntime and NumPy.
warpcert predict new.ply --model network:build --weights robust.safetensors --run run.sqlite
warpcert deploy run.sqlite --model network:build --weights robust.safetensors --out classifier.onnx
python classify.py new.npy
