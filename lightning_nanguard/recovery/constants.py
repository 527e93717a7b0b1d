"""Large tensors that no optimizer moves. The snapshots of a stage share one copy of those that stay as they are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from lightning_nanguard.recovery.shares import checksum
from lightning_nanguard.recovery.storage import Store

# Has some numbers read by the host with the next check, and gives them to the function.
Fetch = Callable[[Tensor, Callable[[list[float]], None]], None]


class Comparison:
    """Which tensors still equal their stored copies. The answer lies on the device until it is needed."""

    def __init__(self, keys: list[str], are_equal: Tensor | None) -> None:
        self.keys = keys
        self._on_device = are_equal
        self._on_host: list[float] = []

    def ride_on(self, fetch: Fetch) -> None:
        if self._on_device is not None:
            fetch(self._on_device, self._receive)

    def unchanged(self) -> set[str]:
        """It waits for the device, unless a check has brought the answer."""
        if self._on_device is not None:
            self._receive(self._on_device.tolist())
        return {key for key, is_equal in zip(self.keys, self._on_host) if is_equal}

    def _receive(self, are_equal: list[float]) -> None:
        self._on_device = None
        self._on_host = are_equal


class Constants:
    """The stored copies, with their checksums on the device. Version counters would miss an edit through `.data`."""

    def __init__(self, store: Store, values: Mapping[str, Tensor], device: torch.device) -> None:
        self.store = store
        self._device = device
        self._checksums = {key: checksum(value, device) for key, value in values.items()}

    def compare(self, values: Mapping[str, Tensor]) -> Comparison:
        keys = [key for key in values if key in self._checksums]
        if not keys:
            return Comparison(keys, None)
        now = torch.stack([checksum(values[key], self._device) for key in keys])
        return Comparison(keys, now == torch.stack([self._checksums[key] for key in keys]))

    def keep_only(self, keys: Collection[str]) -> None:
        """The others have changed, as a teacher's weights do, and each later snapshot stores its own."""
        self._checksums = {key: value for key, value in self._checksums.items() if key in keys}
