"""The largest attention logit of each layer.

Logits that run away make every softmax one-hot, so that no gradient passes and the loss settles at that of guessing.
In bfloat16 or float32 nothing overflows on the way.
"""

from __future__ import annotations

import math
from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard.core.enums import FindingCode, Severity
from lightning_nanguard.core.health import Observation
from lightning_nanguard.monitors import op_taps
from lightning_nanguard.monitors.activations import measurable
from lightning_nanguard.monitors.base import Hazard, Monitor, MonitorContext

_LARGE = 1000.0  # a logit at which bfloat16 rounds by 2 or more, and so decides the softmax
_GROWTH = 10.0  # times the layer's first sample. Some pretrained layers are large from the start, and stay so.
_CONFIRMATIONS = 3  # samples in a row, so that an odd batch is not taken for the weights
_LONGEST_GAP = 50  # steps
_MAX_CALLS = 4  # that are measured of one layer in one step
_MAX_SEQUENCES = 4
_MAX_QUERIES = 64
_MAX_KEYS = 512


def largest_logit(
    query: Tensor, key: Tensor, mask: Tensor | None = None, is_causal: bool = False, scale: float | None = None
) -> Tensor:
    """Of `scaled_dot_product_attention`, over all heads and evenly spread sequences, queries and keys."""
    key_step = math.ceil(key.shape[-2] / _MAX_KEYS)
    # A multiple, so that each query that is kept meets the key of its own position.
    query_step = key_step * math.ceil(query.shape[-2] / (_MAX_QUERIES * key_step))
    rank = max(query.ndim, key.ndim)
    sequence_step = math.ceil(max(len(query), len(key)) / _MAX_SEQUENCES) if rank > 3 else 1

    def thinned(tensor: Tensor, row_step: int, column_step: int) -> Tensor:
        tensor = tensor[(None,) * (rank + 1 - tensor.ndim)]
        return tensor[:, ::sequence_step][..., ::row_step, ::column_step]

    queries = thinned(query, query_step, 1).float()
    keys = thinned(key, key_step, 1).float()
    if 1 < keys.shape[-3] < queries.shape[-3]:  # grouped queries share a head of keys
        keys = keys.repeat_interleave(queries.shape[-3] // keys.shape[-3], dim=-3)
    logits = queries @ keys.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        rows = torch.arange(0, query.shape[-2], query_step, device=query.device)
        columns = torch.arange(0, key.shape[-2], key_step, device=query.device)
        logits = logits.masked_fill(columns > rows[:, None], -math.inf)
    if mask is not None:
        mask = thinned(mask, query_step, key_step)
        logits = logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask
    return logits.amax()


class Attention(Monitor):
    """Samples a stage's first step, then at doubling gaps, and again at once after a value that is too large.

    The first sample comes before any update, which is what shows a rate that was too high from the start.
    """

    name = "attention"

    def __init__(self, context: MonitorContext, interval: int) -> None:
        super().__init__(context)
        self._interval = interval
        self._gap = 1
        self._next_step = 0
        self._taps: ExitStack | None = None  # of the running step
        self._layers: dict[int, str] | None = None  # by id. Looked up at the step's first attention.
        self._peaks: dict[str, list[Tensor]] = {}
        self._streaks: Counter[str] = Counter()

    def on_step_start(self, step: int, begins_stage: bool) -> None:
        if begins_stage:
            self._gap = 1
        elif step < self._next_step:
            return
        # Unless it finds attention. A stage's first step may compile something, which cuts its sample short.
        self._next_step = step + (1 if begins_stage else self._interval)
        listeners: dict[str, op_taps.Listener] = {
            "scaled_dot_product_attention": self._on_attention,
            "softmax.int": self._on_softmax,
        }
        self._taps = ExitStack()
        op_taps.tap(listeners, self.context.world.device, self._taps)

    def on_check(self, observation: Observation) -> None:
        episode = self.context.trend.episode
        if observation.is_high and episode and episode.length == 2 and "attention" in self.context.memory:
            self._gap = 1
            self._next_step = observation.step + 1

    def on_step_end(self) -> None:
        peaks = self._peaks
        self.close()
        if not peaks:
            return
        step = self.context.current_step()
        self._next_step = step + self._gap
        self._gap = min(2 * self._gap, _LONGEST_GAP, self._interval)
        largest = torch.stack([torch.stack(values).amax() for values in peaks.values()])
        self.fetch(largest, lambda values: self._judge(step, dict(zip(peaks, values))))

    def close(self) -> None:
        if self._taps:
            self._taps.close()
        self._taps = None
        self._layers = None
        self._peaks = {}

    def _on_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        **_: Any,
    ) -> None:
        with self.context.errors.suppress_and_warn("measuring attention"):
            layer = self._layer_to_measure(op_taps.running_module())
            if layer and query.numel() and key.numel():
                self._peaks.setdefault(layer, []).append(largest_logit(query, key, attn_mask, is_causal, scale))

    def _on_softmax(self, logits: Tensor, *_: Any, **__: Any) -> None:
        """`nn.MultiheadAttention` builds the matrix itself when it is asked for its weights, as it is by default."""
        with self.context.errors.suppress_and_warn("measuring attention"):
            module = op_taps.running_module()
            layer = self._layer_to_measure(module) if isinstance(module, nn.MultiheadAttention) else None
            if layer and logits.numel():
                self._peaks.setdefault(layer, []).append(logits.amax().float())

    def _layer_to_measure(self, module: nn.Module | None) -> str | None:
        if self._layers is None:
            self._layers = {id(each): name for name, each in measurable(self.model).items()}
        root = self.model.module
        is_root = module is None or module is root or module is self.model.topology.wrapper
        layer = type(root).__name__ if is_root else self._layers.get(id(module))
        return layer if layer and len(self._peaks.get(layer, ())) < _MAX_CALLS else None

    def _judge(self, step: int, sampled: dict[str, float]) -> None:
        peaks = {layer: peak for layer, peak in sampled.items() if math.isfinite(peak)}
        self.context.log({f"attention/{layer}": peak for layer, peak in peaks.items()})
        self.context.log_layers("attention", step, peaks)
        first_samples = self.context.memory.setdefault("attention", {})
        for layer, peak in peaks.items():
            _, first_peak = first_samples.setdefault(layer, [step, peak])
            is_runaway = peak > max(_LARGE, _GROWTH * abs(first_peak))
            self._streaks[layer] = self._streaks[layer] + 1 if is_runaway else 0
        if self.has_reported(FindingCode.ATTENTION_GROWTH):
            return
        if confirmed := [layer for layer in peaks if self._streaks[layer] >= _CONFIRMATIONS]:
            layer = confirmed[0]  # the first to run; later ones may inherit from it
            self._report_growth(layer, peaks[layer], *first_samples[layer])
        elif any(self._streaks[layer] for layer in peaks):
            self._next_step = step + 1

    def _report_growth(self, layer: str, peak: float, first_step: int, first_peak: float) -> None:
        message = (
            f"This layer's largest attention logit has grown to {peak:.3g}, from {first_peak:.3g} at step "
            f"{first_step}. At that size the softmax saturates and stops learning. Lower the learning rate or warm it "
            "up for longer, or normalise the queries and keys (QK-norm)."
        )
        self.report(Hazard(FindingCode.ATTENTION_GROWTH, Severity.WARNING, layer, message))
