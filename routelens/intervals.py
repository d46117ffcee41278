"""Confidence intervals that several packages share."""

from typing import Any


def student_half_width(standard_error: Any, samples: Any) -> Any:
    """Half the width of Student's 95% interval for a mean. It takes numbers or arrays, and is NaN for one sample."""
    from scipy.stats import t  # late: half a second of imports

    return standard_error * t.ppf(0.975, samples - 1)
