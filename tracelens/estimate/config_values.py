"""The values of a config.json, checked as they are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tracelens.estimate.shape import require_count
from tracelens.model.errors import TracelensError


@dataclass(frozen=True)
class Config:
    values: Mapping[str, Any]

    @property
    def layers(self) -> int:
        return self.count("num_hidden_layers", "n_layer")

    @property
    def hidden(self) -> int:
        return self.count("hidden_size", "n_embd")

    @property
    def heads(self) -> int:
        return self.count("num_attention_heads", "n_head")

    def optional_count(self, *spellings: str, least: int = 1) -> int | None:
        for key in spellings:
            if (value := _without_decimals(self.values.get(key))) is not None:
                require_count(key, value, least)
                return int(value)
        return None

    def count(self, *spellings: str, least: int = 1) -> int:
        if (value := self.optional_count(*spellings, least=least)) is None:
            raise TracelensError(f"has no {' or '.join(spellings)}")
        return value

    def flag(self, key: str) -> bool:
        if (value := self.values.get(key)) not in (True, False, None):
            raise TracelensError(f"{key} must be true or false, not {value!r:.40}")
        return bool(value)

    def layer_numbers(self, key: str) -> set[int] | None:
        """Without those beyond the last layer, which a shortened model's config still lists."""
        if (listed := self.values.get(key)) is None:
            return None
        if not isinstance(listed, list):
            raise TracelensError(f"{key} must be a list of layers, not {listed!r:.40}")
        numbers = list(map(_without_decimals, listed))
        for number in numbers:
            require_count(f"a layer in {key}", number, least=0)
        return {number for number in numbers if number < self.layers}

    def refuse(self, key: str, feature: str) -> None:
        if self.values.get(key):
            raise TracelensError(f"has {feature} ({key}), which the estimate does not cover")


def _without_decimals(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
