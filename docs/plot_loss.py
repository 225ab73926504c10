"""Plots the table that the example prints. Needs matplotlib.

python examples/train_lm.py TEXT --recipe fp8 --steps 2000 --lines 40 | python docs/plot_loss.py
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

steps, bf16, fp8 = np.loadtxt(sys.stdin, skiprows=2, unpack=True)
figure, (loss, gap) = plt.subplots(
    2, sharex=True, height_ratios=(3, 1), figsize=(7, 4.2), layout="constrained"
)
loss.plot(steps, bf16, label="BF16", linewidth=3, color="silver")
loss.plot(steps, fp8, label="FP8", linewidth=1)
loss.set_ylabel("Loss, nats per byte")
loss.legend()
gap.axhline(0, color="silver")
gap.plot(steps, 100 * (fp8 / bf16 - 1), linewidth=1)
gap.set(xlabel="Step", ylabel="FP8 is higher, %")
plt.rcParams["svg.fonttype"] = "none"
figure.savefig(Path(__file__).with_name("fp8-loss.svg"), metadata={"Date": None, "Creator": None})
