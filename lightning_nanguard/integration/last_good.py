"""`last-good.ckpt`: written as the trainer writes its checkpoints, so that it loads as they do, and replaced whole."""

from __future__ import annotations

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from lightning_nanguard.core.loop import Capabilities
from lightning_nanguard.core.world import World
from lightning_nanguard.integration import compat
from lightning_nanguard.integration.namespaces import is_a, is_users
from lightning_nanguard.utils import files, sharding

NAME = "last-good.ckpt"


def save(trainer: Any, world: World, capabilities: Capabilities, folder: str) -> str:
    """Write the present state and return the path. A collective: all ranks raise if one cannot write."""
    path = world.all_gather_object(files.join(folder, NAME))[0]
    with _saving_synchronously(trainer.strategy), ExitStack() as undo:
        sharding.mark_idle(trainer.strategy.model, undo)
        if capabilities.can_replay and _saves_plainly(trainer.strategy) and compat.checkpoint_builder(trainer):
            world.together(partial(_stream, trainer, path))
        elif files.is_local(path):
            _write_and_rename(trainer, world, path)
        elif capabilities.can_replay:  # an upload is atomic
            world.together(partial(_write, trainer, path))
        else:
            _write_and_upload(trainer, world, path)
    return path


def _stream(trainer: Any, path: str) -> None:
    """The file that Lightning would write, without its copy in memory."""
    checkpoint = compat.checkpoint_builder(trainer)(False)  # type: ignore[misc]
    if trainer.is_global_zero:
        with files.replacing(path) as file:
            torch.save(checkpoint, file)


def _write(trainer: Any, path: str) -> None:
    """`Trainer.save_checkpoint` ends in a barrier, which a rank that fails would never reach."""
    if build := compat.checkpoint_builder(trainer):
        trainer.strategy.save_checkpoint(build(False), path)
    else:
        type(trainer).save_checkpoint(trainer, path, weights_only=False)
    for plugin in _plugins(trainer.strategy):
        if is_a(plugin, "AsyncCheckpointIO"):
            plugin.teardown()  # waits for the file


def _write_and_rename(trainer: Any, world: World, path: str) -> None:
    """It is written under its own name in another folder, since a plugin may add files beside it."""
    staging = files.canonical(path) + ".staging"

    def prepare() -> None:
        if trainer.is_global_zero:
            files.remove(staging)
            os.makedirs(staging)

    def publish() -> None:
        for name in files.names_in(staging) if trainer.is_global_zero else ():
            files.move_into_place(files.join(staging, name), path.removesuffix(NAME) + name)

    try:
        world.together(prepare)
        world.together(partial(_write, trainer, files.join(staging, NAME)))
        if world.on_any_rank(bool(files.names_in(staging))):
            world.together(publish)
        else:  # the plugin has a store of its own, in which the path is only a key
            world.together(partial(_write, trainer, path))
            world.together(partial(trainer.strategy.remove_checkpoint, files.join(staging, NAME)))
    finally:
        if trainer.is_global_zero:
            files.remove(staging)


def _write_and_upload(trainer: Any, world: World, path: str) -> None:
    """The sharded strategies take every path to be local. Each host uploads what its ranks have written."""
    staging = world.all_gather_object(os.path.join(tempfile.gettempdir(), f"nanguard-{uuid.uuid4().hex}"))[0]
    written = files.join(staging, NAME)
    speaks_for_host = trainer.local_rank == 0

    def make_way() -> None:
        if trainer.is_global_zero and os.path.isdir(written) and files.exists(path):
            files.set_aside(path)

    try:
        world.together(partial(_write, trainer, written))
        world.together(make_way)
        world.together(lambda: files.upload(written, path) if speaks_for_host else None)
        world.together(lambda: files.remove(path + ".previous") if trainer.is_global_zero else None)
    finally:
        if speaks_for_host:
            files.remove(staging)


@contextmanager
def _saving_synchronously(strategy: Any) -> Iterator[None]:
    """AsyncCheckpointIO would copy all tensors on the device, and raise our errors at the user's next save."""
    plugin = strategy.checkpoint_io
    with ExitStack() as undo:
        if is_a(plugin, "AsyncCheckpointIO") and not is_users(plugin.save_checkpoint):
            undo.callback(setattr, strategy, "checkpoint_io", plugin)
            strategy.checkpoint_io = plugin.checkpoint_io
        yield


def _saves_plainly(strategy: Any) -> bool:
    plugin = strategy.checkpoint_io
    is_overridden = is_users(strategy.save_checkpoint) or is_users(plugin.save_checkpoint)
    return is_a(plugin, "TorchCheckpointIO") and not is_a(plugin, "XLACheckpointIO") and not is_overridden


def _plugins(strategy: Any) -> Iterator[Any]:
    """The strategy's CheckpointIO, and those that it wraps."""
    plugin = strategy.checkpoint_io
    while plugin is not None:
        yield plugin
        plugin = getattr(plugin, "checkpoint_io", None)
