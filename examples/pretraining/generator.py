"""Generated series to pretrain on. Every function returns (series, rows)."""

import numpy as np
from scipy.signal import lfilter


class Generator:
    def __init__(self, rng, count, rows, periods):
        self.rng, self.count, self.rows = rng, count, rows
        self.short, self.long = periods
        self.time = np.arange(rows)

    def uniform(self, low, high):
        return self.rng.uniform(low, high, (self.count, 1))

    def log_uniform(self, low, high):
        return np.exp(self.uniform(np.log(low), np.log(high)))

    def chance(self, probability):
        return self.uniform(0, 1) < probability

    def normal(self, rows=None):
        return self.rng.standard_normal((self.count, rows or self.rows))

    def events(self, rate):
        return self.rng.random((self.count, self.rows)) < rate

    def filtered(self, shocks, persistence):
        return np.stack(
            [lfilter([1], [1, -p], row) for row, p in zip(shocks, persistence[:, 0], strict=True)]
        )

    def wander(self, memory, shocks=None):
        """An AR(1) process of unit variance that forgets over about ``memory`` steps."""
        persistence = np.exp(-1 / memory)
        shocks = (self.normal() if shocks is None else shocks) * np.sqrt(1 - persistence**2)
        shocks[:, 0] = self.normal(1)[:, 0]
        return self.filtered(shocks, persistence)

    def shocks(self):
        """Often heavy-tailed, skewed, or calm and wild by turns."""
        values = self.normal() * np.exp(self.chance(0.6) * self.uniform(0, 0.6) * self.normal())
        values += self.chance(0.3) * self.uniform(-0.1, 0.3) * (values**2 - 1).clip(max=20)
        volatility = self.chance(0.5) * self.uniform(0, 0.7)
        return values * np.exp(volatility * self.wander(self.log_uniform(3, 200)))

    def shape(self, period):
        """One repeat of a cycle, at unit variance: smooth, ragged, on and off, or a few peaks."""
        harmonics = np.arange(1, period // 2 + 1)
        sizes = self.normal(len(harmonics)) + 1j * self.normal(len(harmonics))
        # A day passes smoothly, while one week or month can differ much from the next.
        is_daily = period % 24 == 0
        sizes *= harmonics ** -self.uniform(0.9 if is_daily or period > 52 else 0.2, 2.5)
        wave = _unit(np.fft.irfft(np.pad(sizes, ((0, 0), (1, 0))), period))
        wave = np.where(self.chance(0.2), np.tanh(5 * (wave + self.uniform(-0.7, 0.7))), wave)
        wave = np.where(self.chance(0.3), np.exp(self.uniform(0.2, 1) * wave), wave)
        peaks = (self.rng.random(wave.shape) < 2 / period) * self.rng.exponential(3, wave.shape)
        return _unit(wave + self.chance(0.03 if is_daily else 0.3) * peaks)

    def cycle(self, period):
        """Its size and its shape change slowly."""
        first, second = (self.shape(period)[:, self.time % period] for _ in range(2))
        size, turn = (self.wander(period * self.log_uniform(1, 60)) for _ in range(2))
        return first * np.exp(self.uniform(0, 0.6) ** 2 * size) + (
            self.uniform(0, 0.75) ** 2 * turn * second
        )

    def seasons(self):
        if self.short == 1:
            return np.zeros((self.count, self.rows))
        values = self.cycle(self.short)
        day = self.time // self.short
        if 1 < self.long <= 7 * self.short:
            # Weekends and holidays have a pattern of their own.
            days = self.long // self.short
            is_off = (day + self.rng.integers(days, size=(self.count, 1))) % days >= 5
            is_off = is_off | (self.rng.random((self.count, day[-1] + 1)) < 0.025)[:, day]
            other = self.uniform(0, 1) * values + self.uniform(0, 0.7) * self.cycle(self.short)
            values = np.where(is_off & self.chance(0.7), other - self.uniform(0, 1), values)
            values += self.log_uniform(0.02, 0.5) * self.cycle(self.long)
        elif self.long > 1:
            values = self.chance(0.7) * values + self.log_uniform(0.1, 3) * self.cycle(self.long)
        # What one repeat passes on to the next, as a seasonal autoregression does.
        echo = self.wander(self.log_uniform(0.3, max(1, self.short / 4)))
        for start in range(self.short, self.rows, self.short):
            width = min(self.short, self.rows - start)
            echo[:, start : start + width] += 0.7 * echo[:, start - self.short :][:, :width]
        return values + self.chance(0.5) * self.log_uniform(0.02, 0.3) * echo

    def trend(self):
        """In units of a step's noise: growth that changes, a walk, shifts and slow swings."""
        slope = self.wander(self.log_uniform(2, 60), self.shocks()) * self.log_uniform(0.1, 1.5)
        slope += self.chance(0.7) * (self.normal(1) + 0.8)
        is_slow = self.long == 1 and self.short <= 12
        growth = self.log_uniform(0.02, 2.5) / max(1, self.short / 4) ** 0.7
        values = self.chance(0.7 if is_slow else 0.2) * growth * slope.cumsum(1)
        momentum = self.chance(0.5) * self.uniform(0, 0.85)
        walk = self.filtered(self.shocks(), momentum)
        memory = np.where(self.chance(0.4), 1e5, self.log_uniform(2, 300))
        walk = self.filtered(walk, np.exp(-1 / memory))
        values += self.chance(0.85) * self.log_uniform(0.1, 1.5) * walk
        jumps = self.events(self.log_uniform(0.3, 4) / self.rows) * self.normal()
        return values + self.chance(0.2) * self.log_uniform(2, 60) * jumps.cumsum(1)

    def bursts(self):
        """Floods and promotions: a sudden rise that dies away."""
        rises = self.events(self.log_uniform(0.01, 0.25)) * np.exp(self.normal())
        rises = self.filtered(rises, self.uniform(0, 0.6))
        return self.filtered(rises, self.uniform(0, 0.97) * self.chance(0.7))

    def activity(self):
        """Traffic, load and visits: a routine, times a level that strays and comes back."""
        day, days = self.time // self.short, max(1, self.long // self.short)
        usual, other = (self.shape(self.short)[:, self.time % self.short] for _ in range(2))
        other = _unit(usual * self.uniform(0, 1.5) + other * self.uniform(0.1, 1))
        routine = usual
        if 1 < days <= 7:
            weekday = (day + self.rng.integers(days, size=(self.count, 1))) % days
            is_odd = self.rng.random((self.count, day[-1] + 1)) < self.log_uniform(0.005, 0.06)
            is_off = ((weekday >= 5) | is_odd[:, day]) & self.chance(0.85)
            routine = np.where(is_off, self.uniform(0.2, 1) * (other + 1) - 1, usual)
        if days > 1:
            routine = routine + self.log_uniform(0.05, 0.6) * self.cycle(self.long)
        routine = routine + self.log_uniform(0.03, 0.4) * self.cycle(self.short)
        # Some rest at night, and some only dip.
        routine = np.logaddexp(0, 6 * (routine + self.uniform(0.5, 2))) / 6
        base = self.chance(0.6) * self.log_uniform(0.05, 5)
        size = self.log_uniform(0.02, 0.4)
        spans = (0.02, 0.3), (0.3, 4), (4, 100)
        strays = [
            size
            * self.log_uniform(0.2, 1.5)
            * self.wander(self.short * self.log_uniform(*span), self.shocks())
            for span in spans
        ]
        smooth = self.chance(0.5) * self.uniform(0, 0.85)
        strays = self.filtered(sum(strays), smooth) * (1 - smooth)
        level = (base + routine * np.exp(strays.clip(-3, 3) * self.uniform(0, 1))) * np.exp(
            strays.clip(-3, 3) * self.uniform(0, 1)
        )
        return (
            level + size * self.log_uniform(0.05, 1) * level ** self.uniform(0.5, 1) * self.normal()
        )

    def draw(self):
        if self.short > 1 and self.rng.random() < (0.5 if self.short not in (4, 12, 52) else 0.1):
            return self.activity()
        noise = self.wander(self.log_uniform(0.1, 4), self.shocks())
        noise *= np.where(self.chance(0.3), self.log_uniform(0.02, 0.5), self.log_uniform(0.5, 3))
        seasons = self.seasons() * self.chance(0.75)
        noise *= np.exp(self.chance(0.5) * self.uniform(0, 0.6) * seasons.clip(-2, 2))
        values = self.trend() + noise + self.log_uniform(0.5, 30) * seasons
        values += self.chance(0.15) * self.log_uniform(1, 30) * self.bursts()
        values = _unit(values)

        grown = np.exp((self.uniform(0.1, 1) * values).clip(-6, 6))
        counts = self.rng.poisson(
            self.log_uniform(0.05, 30) * grown * np.exp(self.uniform(0, 0.8) * self.normal())
        )
        kind = self.uniform(0, 1)
        floor = self.uniform(-1.5, 0.3)
        values = np.select(
            [kind < 0.5, kind < 0.8, kind < 0.92, kind < 0.96],
            [values, grown, counts, values.clip(floor, floor + self.uniform(1.5, 6))],
            np.round(values * self.log_uniform(1, 6)),
        )
        spikes = self.events(self.log_uniform(0.002, 0.04)) * self.normal()
        size = self.log_uniform(0.5, 8) * values.std(1, keepdims=True)
        return values + (self.chance(0.15) & (kind < 0.8)) * size * spikes

    def gaps(self):
        """Where values are missing: here and there, or in runs."""
        runs = self.wander(self.log_uniform(0.1, 100)) > self.uniform(0.8, 2.5)
        return runs & self.chance(0.12)


def _unit(values):
    centred = values - values.mean(1, keepdims=True)
    return centred / (centred.std(1, keepdims=True) + 1e-9)
