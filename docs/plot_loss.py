"""Plots the table that the example prints. Needs matplotlib.

python examples/train_lm.py TEXT --recipe fp8 --steps 2000 --lines 40 | python docs/plot_loss.py
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

_, header, *lines = sys.stdin
columns = dict(zip(header.split(), np.loadtxt(lines, unpack=True), strict=True))
steps, bf16 = columns.pop("step"), columns.pop("moefuse")
columns.pop("pytorch", None)
figure, (loss, gap) = plt.subplots(
    2, sharex=True, height_ratios=(2, 1), figsize=(7, 4.6), layout="constrained"
)
loss.plot(steps, bf16, label="BF16", linewidth=3, color="silver")
gap.axhline(0, color="silver")
for recipe, losses in columns.items():
    loss.plot(steps, losses, label=recipe.upper(), linewidth=1)
    gap.plot(steps, 100 * (losses / bf16 - 1), linewidth=1)
loss.set_ylabel("Loss, nats per byte")
loss.legend()
gap.set(xlabel="Step", ylabel="Above BF16, %")
plt.rcParams["svg.fonttype"] = "none"
figure.savefig(Path(__file__).with_name("loss.svg"), metadata={"Date": None, "Creator": None})
