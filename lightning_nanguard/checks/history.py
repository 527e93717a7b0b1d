"""A little of the run's past, for the faults that one step cannot explain."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_nanguard import reductions
from lightning_nanguard.checks.trend import Trend
from lightning_nanguard.layout import Layout, parameters_of
from lightning_nanguard.steps import History

_STEEP = 100  # times the usual value
_RECENT = 50  # steps for which a stage change is worth naming

_Norms = tuple[list[str], Tensor]


class Recorder:
    def __init__(self) -> None:
        self._rates: dict[int, deque[tuple[int, list[float]]]] = {}  # by optimizer: each change of the rates
        self._calm: dict[int, _Norms] = {}
        self._first_high: tuple[int, int, _Norms] | None = None  # onset, optimizer

    def note_rates(self, step: int, index: int, rates: list[Any]) -> None:
        changes = self._rates.get(index) or self._rates.setdefault(index, deque(maxlen=2048))
        if (not changes or changes[-1][1] != rates) and all(isinstance(rate, float | int) for rate in rates):
            changes.append((step, rates))

    def note_layers(self, layout: Layout, index: int, onset: int | None) -> None:
        """Keep each gradient's norm on the device: as the calm baseline, or as an episode's first high reading."""
        if onset is not None and self._first_high and self._first_high[0] == onset:
            return
        grads = {layout.name(p): p.grad for p in parameters_of(layout.optimizers[index]) if p.grad is not None}
        norms = list(grads), reductions.each_norm(list(grads.values()), layout.device)
        if onset is None:
            self._calm[index] = norms
        else:
            self._first_high = onset, index, norms

    def rates_at(self, index: int, step: int) -> list[float]:
        changes = self._changes(index)
        return next((rates for since, rates in reversed(changes) if since <= step), changes[0][1])

    def history(self, trend: Trend, stage: tuple[int, str] | None, step: int, index: int) -> History:
        history = History(trend.onset)
        changes = self._changes(index)
        history.rates = next((rates for _, rates in reversed(changes) if any(rate > 0 for rate in rates)), [])
        since = step if history.onset is None else history.onset
        if stage and since - _RECENT <= stage[0] <= step + 1:
            history.facts["stage"] = f"a new stage began at step {stage[0]}: {stage[1]}"
        if history.onset is None:
            return history
        episode, growth = trend.episode, trend.growth
        history.steep = bool(growth or (episode and episode.ratio >= _STEEP))
        if episode:
            history.facts["growth"] = f"the {episode.signal} went from about {episode.usual:.3g} to {episode.peak:.3g}"
        elif growth:
            history.facts["growth"] = f"the loss or the gradient norm rose {growth.growth:.3g}-fold"
        history.rates_at_onset = self.rates_at(index, history.onset)
        if history.rates_at_onset:
            then, before = max(history.rates_at_onset), max(self.rates_at(index, history.onset - 10))
            moved = (
                f", {'up' if then > before else 'down'} from {before:.3g} ten steps before" if then != before else ""
            )
            history.facts["rate"] = f"the learning rate was {then:.3g} at the onset{moved}"
        history.first_layer = self._first_layer(episode.onset) if episode else None
        return history

    def _changes(self, index: int) -> Sequence[tuple[int, list[float]]]:
        return self._rates.get(index) or [(0, [])]

    def _first_layer(self, onset: int) -> str | None:
        if not self._first_high or self._first_high[0] != onset or self._first_high[1] not in self._calm:
            return None
        _, index, (names, norms) = self._first_high
        calm = dict(zip(self._calm[index][0], self._calm[index][1].tolist()))
        floor = 1e-3 * max(calm.values(), default=0.0)  # a gradient that was next to nothing grows by any factor
        growth = {name: norm / max(calm[name], floor) for name, norm in zip(names, norms.tolist()) if calm.get(name)}
        return max(growth, key=growth.__getitem__) if growth else None
