"""The ways to shard a model. Each owns its schedules, their copies and memory, its plan and its lines to paste."""

from tracelens.schemes.registry import Schemes
from tracelens.schemes.scheme import Adherence, Scheme

__all__ = ["Adherence", "Scheme", "Schemes"]
