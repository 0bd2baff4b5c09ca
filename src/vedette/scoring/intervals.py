"""Confidence intervals for proportions."""

from statistics import NormalDist


def _compute_z_score(interval_count: int) -> float:
    """Return the quantile at which all the intervals hold with 95% confidence, by Bonferroni."""
    return round(NormalDist().inv_cdf(1 - 0.025 / interval_count), 2)


Z_95 = _compute_z_score(1)


def compute_wilson_interval(
    percent: float, row_count: int, interval_count: int = 1
) -> tuple[float, float]:
    """Return the Wilson interval, in percent, of a proportion among `row_count` rows.

    `interval_count` such intervals hold at once.
    """
    proportion = percent / 100
    correction = _compute_z_score(interval_count) ** 2 / row_count
    half_width = (correction * proportion * (1 - proportion) + correction**2 / 4) ** 0.5
    center = proportion + correction / 2
    low, high = (
        round(100 * (center + sign * half_width) / (1 + correction), 9) for sign in (-1, 1)
    )
    return low, high


def compute_paired_interval(
    only_first_count: int, only_second_count: int, row_count: int
) -> tuple[float, float]:
    """Return the 95% interval, in points, of the difference of two proportions on the same rows.

    The counts are of the discordant rows. Each gets one more (Bonett and Price, 2012), so that the
    interval is not empty where the two agree on every row.
    """
    first, second = (
        (count + 1) / (row_count + 2) for count in (only_first_count, only_second_count)
    )
    difference = first - second
    half_width = Z_95 * ((first + second - difference**2) / (row_count + 2)) ** 0.5
    return 100 * max(difference - half_width, -1.0), 100 * min(difference + half_width, 1.0)
