#!/bin/sh
# Which scans are safe within 10 degrees of tilt? Run this in its own folder.
set -e
python make_scans.py
warpcert inspect scans --up y  # Look at inspect.png: the objects should stand upright.

# A first model, and what it can prove. tilt.csv has a row for each scan, with a column `certified`.
warpcert train scans --up y --architecture network:build --points 64 --epochs 10 --out plain.safetensors
warpcert certify scans --up y --model network:build --weights plain.safetensors \
    --deformation rotation-xyz --radius 10deg --out plain.sqlite
warpcert export plain.sqlite --out tilt.csv

# Train it further on the noise that certifies tilt.
warpcert train scans --up y --model network:build --weights plain.safetensors \
    --deformation rotation-xyz --sigma 0.15 --epochs 40 --out robust.safetensors

# The CI step: the weights carry their classes, points and noise. It exits with 1 under 90%.
warpcert certify scans --up y --model network:build --weights robust.safetensors --radius 10deg --min-accuracy 0.9
