"""What the commands give, as objects for scripts and notebooks. docs/python-api.md lists their members."""

from tracelens.notebook.diagnosis import Diagnosis, diagnose
from tracelens.notebook.results import (
    Breakdown,
    Comparison,
    CriticalPath,
    Prediction,
    Recommendation,
    Recommendations,
    Scaling,
    Verdict,
)
from tracelens.notebook.trend import Trend, read_trend

__all__ = [
    "Breakdown",
    "Comparison",
    "CriticalPath",
    "Diagnosis",
    "Prediction",
    "Recommendation",
    "Recommendations",
    "Scaling",
    "Trend",
    "Verdict",
    "diagnose",
    "read_trend",
]
