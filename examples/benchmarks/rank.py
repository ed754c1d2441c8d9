"""Rank, gradient norms and validation curves of enhanced against softmax attention.

python rank.py weather:96 ecl35 --data FOLDER --plot rank.png
"""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import protocol
import tasks
from pytorch_lightning import Callback


class Curves(Callback):
    def __init__(self):
        self.gradients, self.validation = [], {}

    def on_after_backward(self, trainer, module):
        attention = module.network.mixer.encoders[0].blocks[0].attention
        query_and_key, value = attention.qkv.weight.grad.split(2 * attention.qkv.in_features)
        self.gradients.append([float(query_and_key.norm()), float(value.norm())])

    def on_validation_end(self, trainer, module):
        self.validation[trainer.global_step] = float(trainer.callback_metrics["val_loss"])


def main():
    parser = protocol.parser(__doc__)
    parser.add_argument("tasks", nargs="+", help="NAME:HORIZON")
    parser.add_argument("--plot", default="rank.png")
    args = protocol.start(parser)
    figure, panels = plt.subplots(
        1, len(args.tasks), figsize=(9, 3.4), squeeze=False, layout="constrained"
    )
    rows, colours = [], {"enhanced": "black", "softmax": "tab:blue"}
    for spec, axes in zip(args.tasks, panels[0], strict=True):
        task = tasks.parse(spec)
        data, horizon = tasks.split(task, args.data), task.horizons[0]
        for attention, seed in itertools.product(colours, args.seeds):
            curves = Curves()
            options = {"attention": attention, "pl_trainer_kwargs": {"callbacks": [curves]}}
            model = protocol.build("freeformer", data, task.lookback, horizon, seed, **options)
            report = protocol.fit(model, data).explain_attention(data.series[: data.test_start])
            ranks = report.ranks.xs("combined", level="matrix").mean().to_dict()
            gradients = dict(
                zip(("qk_gradient", "v_gradient"), np.median(curves.gradients, 0), strict=True)
            )
            forecasts = protocol.backtest(model, data, horizon)
            scores = protocol.errors(forecasts, protocol.test_windows(data, horizon))
            scores["val_loss"] = min(curves.validation.values())
            protocol.report(rows, task=spec, attention=attention, **ranks, **gradients, **scores)
            label = attention if seed == args.seeds[0] else None
            steps, losses = list(curves.validation)[1:], list(curves.validation.values())[1:]
            axes.plot(steps, losses, color=colours[attention], linewidth=1, label=label)
        axes.set(title=spec, xlabel="training step", ylabel="validation loss")
        axes.legend()
    figure.savefig(args.plot, dpi=90)
    print(
        pd.DataFrame(rows)
        .groupby(["task", "attention"], sort=False)
        .mean()
        .to_string(float_format="%.4g")
    )


if __name__ == "__main__":
    main()
