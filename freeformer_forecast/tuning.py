"""The hand-set numbers behind the defaults. A model is saved with its own copy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    # Scaling
    spike_rank: int = 3
    """A window's bulk ends at its n-th highest and lowest values."""
    spike_fences: tuple[float, float] = (2.0, 10.0)
    """Bulk widths beyond which a value is a spike: one that has passed, and the newest one."""
    spike_min_rows: int = 12
    old_scale_share: float = 0.1
    """The whole window's share of the scale. The recent steps have the rest."""

    # Features and decoder. The starting weights belong to these values.
    recent_steps: int = 24
    spans: tuple[int, ...] = (2, 4, 8, 16, 32, 96)
    repeats: int = 7
    knots: tuple[int, ...] = (1, 2, 3, 5, 8, 12, 18, 28, 48, 96, 192, 384, 768)
    levels: tuple[float, ...] = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98)
    width: int = 192
    log_floor: float = 0.01

    # Calendar and covariates
    max_auto_lookback: int = 2_048
    long_repeats: int = 4
    harmonics: tuple[int, int] = (6, 2)
    """Of the shortest cycle, and of the others, where a layer reads the phase."""
    period_evidence: float = 0.35
    """The share by which the variogram must dip for a period to be taken from the data."""
    cycle_shrinkage: float = 1.5
    """A harmonic is kept in so far as its power exceeds this many times its noise."""
    significance: float = 4.0
    """The t-value that a linear effect or a leader needs."""
    least_factor: float = 0.05
    """A proportional effect below this hides the level, as a closure does."""
    covariate_limit: float = 10.0
    max_covariates: int = 64
    covariate_width: int = 48
    covariate_spans: tuple[int, ...] = (4, 16, 64)
    covariate_rate: float = 1e-2
    covariate_lasso: float = 1e-3
    covariate_gain: float = 0.02
    """The share of the held-out error that the covariates' MLP must remove to be used."""

    # Other variates
    n_leaders: int = 4
    max_lag: int = 24
    whitening_order: int = 3
    embedding_width: int = 16
    neighbourhood: int = 16
    """The variates in a training window of wide data."""

    # Training
    hold_out_share: float = 0.15
    batch_tokens: int = 192
    held_out_tokens: int = 2_048
    epoch_scale: float = 2.2
    """An epoch has this many steps times the fourth root of the training tokens."""
    epochs: int = 8
    thorough_factor: int = 8
    patience: int = 2
    least_gain: float = 0.002
    chance_gain: float = 0.15
    """The held-out gain that chance gives on one independent forecast. It falls by the root."""
    update_gain: float = 0.05
    """On rows that were trained on before, a smaller held-out gain is mostly chance."""
    rate: float = 4e-3
    pretrained_rate: float = 1e-3
    weight_decay: float = 0.01
    average_share: float = 0.15
    """The weights' EMA spans this share of the steps so far."""
    shift_share: float = 0.04
    """The share of training windows that get a lasting level shift."""
    refit_share: float = 0.25

    # Uncertainty
    prior_evidence: float = 4.0
    """How many independent held-out forecasts the uncalibrated network counts for."""
    prior_correlation: float = 0.4
    prior_growth: float = 0.3
    """Past the horizon, errors grow by this power of the step until the data says otherwise."""
    copula_rank: int = 8
    roll_memory: float = 4.0
    """The horizons over which a rolled trend fades."""
