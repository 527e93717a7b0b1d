"""The state of random number generators: the global ones, and those that a module may hold."""

from __future__ import annotations

import functools
import pickle
import random
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


@dataclass(slots=True)
class RNGState:
    """The global generators of torch, Python and NumPy at one moment. The last two are None if they were left out."""

    cpu: Tensor
    accelerator: Tensor | None
    python: Any
    numpy: Any

    @classmethod
    def capture(cls, device: torch.device, torch_only: bool = False) -> RNGState:
        """Reading the other two takes twenty times as long."""
        accelerator = torch.get_device_module(device).get_rng_state(device) if _has_generator(device) else None
        if torch_only:
            return cls(torch.get_rng_state(), accelerator, None, None)
        return cls(torch.get_rng_state(), accelerator, random.getstate(), np.random.get_state(legacy=False))

    @classmethod
    def from_seed(cls, seed: int, device: torch.device) -> RNGState:
        """What seeding them would give. The generators themselves are not touched."""
        cpu = torch.Generator().manual_seed(seed).get_state()
        accelerator = None
        if _has_generator(device):
            with suppress(RuntimeError):  # a backend that has no generators but its global one
                accelerator = torch.Generator(device).manual_seed(seed).get_state()
        return cls(
            cpu, accelerator, random.Random(seed).getstate(), np.random.RandomState(seed).get_state(legacy=False)
        )

    @property
    def is_torch_only(self) -> bool:
        return self.python is None

    def others_have_moved(self) -> bool:
        """Whether Python's or NumPy's generator has been drawn from since."""
        numpy = np.random.get_state(legacy=False)
        return random.getstate() != self.python or pickle.dumps(numpy) != pickle.dumps(self.numpy)

    def restore(self, device: torch.device) -> None:
        torch.set_rng_state(self.cpu)
        if self.accelerator is not None and _has_generator(device):
            torch.get_device_module(device).set_rng_state(self.accelerator, device)
        if not self.is_torch_only:
            random.setstate(self.python)
            np.random.set_state(self.numpy)


@functools.cache
def _has_generator(device: torch.device) -> bool:
    """Of its own, and one that torch can read. It cannot read XLA's."""
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "get_rng_state")


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.SystemRandom):
        return
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
