"""Draws tokens as run.c does, in f32 and with its generator, so that a seed gives the same text."""

from typing import Any

import numpy as np

WORD = (1 << 64) - 1


class Sampler:
    def __init__(self, temperature: float, top_p: float, seed: int) -> None:
        self.temperature, self._top_p = np.float32(temperature), np.float32(top_p)
        self._state = seed & WORD

    def _random(self) -> Any:
        """xorshift64*, as a number in [0, 1)."""
        self._state ^= self._state >> 12
        self._state ^= (self._state << 25) & WORD
        self._state ^= self._state >> 27
        return np.float32(((self._state * 0x2545F4914F6CDD1D & WORD) >> 40) / (1 << 24))

    def draw(self, logits: Any) -> int:
        scaled = logits / self.temperature
        odds = np.exp(scaled - scaled.max())
        # cumsum adds in order, where sum would add in pairs.
        odds /= np.cumsum(odds)[-1]
        coin, tokens = self._random(), np.arange(len(odds))
        if 0 < self._top_p < 1:
            floor = min((1 - self._top_p) / np.float32(len(odds) - 1), odds.max())
            tokens = tokens[~(odds < floor)]
            tokens = tokens[np.argsort(-odds[tokens], kind="stable")]
            running = np.cumsum(odds[tokens])
            tokens = tokens[: np.searchsorted(running, self._top_p, "right") + 1]
            coin *= running[len(tokens) - 1]
        chosen = int(np.searchsorted(np.cumsum(odds[tokens]), coin, "right"))
        return int(tokens[min(chosen, len(tokens) - 1)])
