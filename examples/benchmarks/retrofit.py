"""Other Transformers with and without enhanced attention, whose B starts from noise or from data.

    python retrofit.py ETTh1:96 los_loop --models itransformer patchtst --data FOLDER

Leddam needs an environment with basicts. There, pass --models leddam.
"""

import copy
import itertools

import pandas as pd
import protocol
import tasks
import torch

from freeformer_forecast import enhance_attention

STEPS, CHECK_EVERY, TOKENS_PER_BATCH, MOST_VALIDATION_WINDOWS = 600, 50, 224, 200


def build(name, lookback, horizon, n_variates):
    """A network, and a function that calls it on (batch, look-back, variates)."""
    if name == "leddam":
        from basicts.models.Leddam import Leddam, LeddamConfig

        shape = {"input_len": lookback, "output_len": horizon, "num_features": n_variates}
        config = LeddamConfig(**shape, hidden_size=64, intermediate_size=128, period=16)
        return Leddam(config), lambda x: x
    from neuralforecast.models import PatchTST, iTransformer

    if name == "itransformer":
        network = iTransformer(horizon, lookback, n_variates, hidden_size=64, n_heads=4, d_ff=64)
        return network, lambda x: {"insample_y": x}
    patch = min(16, lookback // 3)
    sizes = {"hidden_size": 16, "n_heads": 4, "linear_hidden_size": 64, "encoder_layers": 2}
    network = PatchTST(horizon, lookback, patch_len=patch, stride=patch // 2, **sizes)
    return network, lambda x: {"insample_y": x.mT.flatten(0, 1).unsqueeze(-1)}


def run(name, variant, data, lookback, horizon, seed):
    values = torch.tensor(data.series.values())
    windows = values.unfold(0, lookback + horizon, 1).mT
    training = windows[: data.train_end - lookback - horizon + 1]
    validation = windows[data.train_end - lookback : data.test_start - lookback - horizon + 1]
    torch.manual_seed(seed)
    network, wrap = build(name, lookback, horizon, values.shape[1])
    if variant != "plain":
        rows = data.series[: data.train_end] if variant == "from data" else None
        enhance_attention(network, wrap(training[:2, :lookback]), data=rows)

    def errors(batch):
        forecast = network(wrap(batch[:, :lookback]))
        if name == "patchtst":
            forecast = forecast.view(len(batch), -1, horizon).mT
        return forecast - batch[:, lookback:]

    @torch.no_grad()
    def all_errors(part):
        network.eval()
        return torch.cat([errors(batch) for batch in part.split(size * 4)])

    size = max(2, TOKENS_PER_BATCH // values.shape[1])
    batches = torch.randint(
        len(training), (STEPS, size), generator=torch.Generator().manual_seed(seed)
    )
    optimiser = torch.optim.Adam(network.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 2e-3, total_steps=STEPS, pct_start=0.1
    )
    checked = []
    for step, chosen in enumerate(batches, 1):
        network.train()
        optimiser.zero_grad()
        errors(training[chosen]).abs().mean().backward()
        optimiser.step()
        schedule.step()
        if step % CHECK_EVERY == 0:
            stride = len(validation) * values.shape[1] // (7 * MOST_VALIDATION_WINDOWS) | 1
            loss = all_errors(validation[::stride]).abs().mean()
            checked.append((float(loss), copy.deepcopy(network.state_dict())))
    network.load_state_dict(min(checked, key=lambda pair: pair[0])[1])
    return float(all_errors(windows[data.test_start - lookback :]).square().mean())


def main():
    parser = protocol.parser(__doc__)
    parser.add_argument("tasks", nargs="+", help="NAME:HORIZON")
    parser.add_argument("--models", nargs="+", default=["itransformer", "patchtst"])
    args = protocol.start(parser)
    rows = []
    for spec, name, seed in itertools.product(args.tasks, args.models, args.seeds):
        task = tasks.parse(spec)
        data = tasks.split(task, args.data)
        # PatchTST's tokens are stretches of time, which have no leaders.
        variants = ["plain", "from noise", *["from data"] * (name != "patchtst")]
        errors = [run(name, one, data, task.lookback, task.horizons[0], seed) for one in variants]
        for variant, mse in zip(variants, errors, strict=True):
            gain = 100 * (1 - mse / errors[0])
            protocol.report(rows, task=spec, model=name, start=variant, mse=mse, gain_percent=gain)
    table = pd.DataFrame(rows).groupby(["task", "model", "start"], sort=False).agg(["mean", "std"])
    print(table.round(4).to_string())


if __name__ == "__main__":
    main()
