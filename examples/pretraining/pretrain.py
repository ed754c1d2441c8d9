"""Make the starting weights from generated series: `python pretrain.py OUT.safetensors`."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from generator import Generator
from safetensors.torch import save_file
from torch import nn

from freeformer_forecast.nn.calendar import Calendar
from freeformer_forecast.nn.decoder import Head, Trunk, interpolation
from freeformer_forecast.nn.features import N_PROFILES, Describer, Description
from freeformer_forecast.nn.scaling import RobustNorm
from freeformer_forecast.training.cycles import fit_profiles
from freeformer_forecast.training.loss import distribution_loss
from freeformer_forecast.training.windows import Shape, Table, Windows
from freeformer_forecast.tuning import Tuning

TUNING = Tuning()
# A short and a long period, the longest usual horizon, and how often to draw them.
KINDS = [
    ((1, 1), 12, 3),
    ((1, 1), 200, 3),
    ((4, 1), 12, 2.5),
    ((12, 1), 24, 4),
    ((52, 1), 26, 3),
    ((7, 1), 60, 2),
    ((5, 1), 30, 0.5),
    ((7, 364), 60, 2),
    ((24, 1), 200, 2),
    ((24, 168), 168, 4),
    ((48, 336), 200, 1.5),
    ((96, 672), 200, 0.7),
    ((144, 1), 300, 0.5),
    ((288, 1), 300, 0.4),
]
SERIES, ORIGINS, STEPS = 64, 6, 6
RATE = 2e-3


def fitted_calendar(values, known, periods):
    """The profiles that a fit would find in the first ``known`` rows, on every row."""
    time = np.arange(values.shape[1], dtype=float)
    windows = Windows([Table(values.T, position=time)], Shape(1, 0, 1))
    windows.limits = np.array([known])
    calendar = Calendar(tuple(1 / period for period in periods))
    return fit_profiles(calendar, windows, windows.visible(), TUNING)[1].T


def draw_windows(rng):
    """One kind of series, described, with a few sampled steps of each window's future."""
    odds = np.array([kind[2] for kind in KINDS])
    periods, horizon, _ = KINDS[rng.choice(len(KINDS), p=odds / odds.sum())]
    horizon = 768 if rng.random() < 0.03 else int(horizon * rng.uniform(0.4, 1))
    lookback = min(
        max((TUNING.long_repeats if periods[1] > 1 else TUNING.repeats) * max(periods), 128), 2_048
    )
    if rng.random() < 0.35:
        lookback = int(lookback * np.exp(rng.uniform(np.log(6 / lookback), 0) / rng.choice([1, 2])))
    room = max(2 * horizon, lookback // 2)
    cycles = [period for period in periods if period > 1] if rng.random() < 0.5 else []
    known = max(lookback, min(int(max(cycles, default=0) * rng.uniform(3, 14)), 4_000))
    generator = Generator(rng, SERIES, known + room + horizon, periods)
    values = np.where(generator.gaps(), np.nan, generator.draw())
    calendar = fitted_calendar(values, known, cycles)
    # A calendar may have changed in size since, or be a panel's that does not suit this series.
    others = np.roll(calendar / calendar.std(1, keepdims=True).clip(1e-9), 1, 0)
    others *= calendar.std(1, keepdims=True)
    calendar = calendar * np.exp(generator.chance(0.3) * generator.uniform(-0.7, 0.7))
    calendar += generator.chance(0.15) * generator.uniform(0, 0.7) * (others - calendar)
    values = values - calendar
    rows = np.arange(SERIES).repeat(ORIGINS)[:, None]
    ends = known + rng.integers(room, size=rows.shape)
    past = values[rows, ends + np.arange(-lookback, 0)]
    lengths = np.exp(rng.uniform(np.log(max(2, lookback / 40)), np.log(lookback), rows.shape))
    is_cut = rng.random(rows.shape) < (0.5 if lookback <= 364 else 0.15)
    past[is_cut & (np.arange(lookback, 0, -1) > lengths)] = np.nan

    steps = np.sort(np.ceil(horizon * rng.random(STEPS) ** 1.5)).astype(int)
    window = RobustNorm(tuple(p if p <= lookback else 1 for p in periods), TUNING)(
        torch.tensor(past)
    )
    span = min(lookback, max(TUNING.spans[-1], periods[0] if periods[0] <= lookback else 1))
    before, ahead = (
        (torch.tensor(calendar[rows, ends + offsets]) / window.scale).float().clamp(-1e3, 1e3)
        for offsets in (np.arange(-span, 0), steps - 1)
    )
    found = Describer(lookback, torch.tensor(steps), periods, TUNING)(window, before, ahead)
    # To share one pool, every window gets both periods, with zeros for an absent one.
    seasons = [*found.seasons, *[torch.zeros(len(past), N_PROFILES, STEPS)] * 2][:2]
    scatter = [*found.scatter, *[torch.zeros(len(past), STEPS)] * 2][:2]
    target = ((torch.tensor(values[rows, ends + steps - 1]) - window.center) / window.scale).float()
    target = target.where(target.isfinite(), torch.nan)

    # Each series' errors count relative to those of its best simple forecast.
    simple = torch.stack(
        [
            0 * target,
            0 * target + found.levels[:, 3:4],
            seasons[0][:, 3] + found.levels[:, 10:11],
        ]
    )
    errors = ((simple - target).abs() * window.scale).view(3, SERIES, -1).nanmean(-1).amin(0)
    unit = errors + 0.01 * torch.tensor(np.nan_to_num(values + calendar).std(1))
    weight = (window.scale / unit.repeat_interleave(ORIGINS)[:, None]).float().clamp(max=30)
    kept = (weight[:, 0] > 0) & (target.nan_to_num().abs().amax(1) < 1e3)
    steps = torch.tensor(steps).expand(len(kept), -1)
    parts = *found[:-2], *seasons, *scatter, steps, target, weight
    return [part[kept].half() for part in parts]


def description(parts):
    return Description(*parts[:-4], parts[-4:-2], parts[-2:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--draws", type=int, default=6_000)
    parser.add_argument("--steps", type=int, default=50_000)
    args = parser.parse_args()
    started, rng = time.process_time(), np.random.default_rng(0)
    torch.manual_seed(0)
    pool = [
        torch.cat(parts)
        for parts in zip(*(draw_windows(rng) for _ in range(args.draws)), strict=True)
    ]
    print(f"{len(pool[0]):,} windows after {time.process_time() - started:.0f} s", flush=True)

    example = description(pool[:-3])
    trunk, head = Trunk(pool[0].shape[-1], TUNING.width), Head(example, len(TUNING.knots), TUNING)
    network = nn.ModuleDict({"trunk": trunk, "head": head})
    shares = interpolation(torch.arange(TUNING.knots[-1] + 1), TUNING.knots).T.contiguous()
    optimiser = torch.optim.AdamW(network.parameters(), 0, (0.9, 0.98), 1e-8, 0.05, fused=True)
    levels, total = torch.tensor(TUNING.levels), 0.0
    for step in range(1, args.steps + 1):
        chosen = torch.randint(len(pool[0]), (512,))
        *found, steps, target, weight = (part.index_select(0, chosen).float() for part in pool)
        found = description(found)
        decoded = head.decode(trunk(found), found, shares[steps.long()].mT, steps)
        errors = target - decoded.trend - sum(decoded.seasons) - decoded.calendar
        weight, errors = weight * errors.isfinite(), errors.nan_to_num()
        losses = errors.abs() + distribution_loss(errors, decoded.find_spread(), levels)
        loss = (losses * weight).mean()
        network.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 2.0, foreach=True)
        optimiser.param_groups[0]["lr"] = RATE * min(step / 300, 1 - step / args.steps)
        optimiser.step()
        total += (errors.detach().abs() * weight).mean().item()
        if step % 2_000 == 0:
            print(f"{step} {total / 2_000:.4f} {time.process_time() - started:.0f} s", flush=True)
            total = 0.0
    save_file(network.state_dict(), args.out)


if __name__ == "__main__":
    main()
