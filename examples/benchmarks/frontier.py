"""Plot test error against training time, from the lines that `speed.py fit` printed.

python speed.py fit --data FOLDER | tee fit.txt && python frontier.py fit.txt frontier.png
"""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

source, picture = sys.argv[1:]
figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
pattern = r"model=(\S+) mse=(\S+) .*fit_s=(\S+)"
for name, mse, seconds in re.findall(pattern, Path(source).read_text(encoding="utf-8")):
    place = float(seconds), float(mse)
    axes.plot(*place, "o", color="tab:red" if name in ("freeformer", "paper") else "tab:blue")
    axes.annotate(name, place, (6, 4), textcoords="offset points")
axes.set(xscale="log", xlabel="seconds to train, on one thread", ylabel="test MSE")
axes.set_title("ETTh1, 96 steps from 96")
axes.margins(0.12)
figure.savefig(picture, dpi=100)
