"""Several processes with one device each: DDP or FSDP2, applied from outside the model."""

import atexit
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torch_gpt.launch import follow_leader, start_workers
from torch_gpt.model import Block
from torch_gpt.network import Network
from twingpt.backend import BackendOptions
from twingpt.system.errors import UserError
from twingpt.system.processes import RENDEZVOUS


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    sharded: bool = False

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all processes, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def shard(self, network: Network, device: torch.device) -> None:
        """Leave each process its share of every tensor, cut along the first axis.

        A block is gathered only while it runs. That is safe where no other code reads its tensors,
        so a stand-alone model, and a block that shares one, are gathered for the whole pass.
        """
        if not self.sharded:
            return
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

        model, mesh = network.module, init_device_mesh(device.type, (self.size,))
        if scalars := [path for path, one in model.named_parameters() if not one.ndim]:
            raise UserError(
                f"torch's FSDP cannot shard {scalars[0]}, which has no dimensions. Give it the "
                "shape [1], or set train.sharding=replicated."
            )
        uses = Counter(one for _, one in model.named_parameters(remove_duplicate=False))
        for block in [] if network.outline.standalone else network.blocks():
            if all(uses[one] == 1 for one in block.parameters()):
                # FSDP would not gather a user's block again for a term that it adds to the loss.
                fully_shard(block, mesh=mesh, reshard_after_forward=type(block) is Block)
        # The head is used after `hidden` has returned, so the root's tensors must stay whole.
        fully_shard(model, mesh=mesh, reshard_after_forward=False)
        if network.outline.fused:
            register_fsdp_forward_method(model, "hidden")

    def share_buffers(self, network: Network) -> None:
        """The first process's buffers are the ones that are stored, so all must go on from them."""
        for buffer in network.stored_buffers().values() if self.size > 1 else ():
            dist.broadcast(buffer.detach(), 0)

    def reshard(self, model: nn.Module) -> None:
        """Give up the root's whole tensors after a pass that has no backward half."""
        if self.sharded:
            model.reshard()  # type: ignore[operator]

    def replicate(self, objective: nn.Module, may_skip_parameters: bool) -> nn.Module:
        if self.size == 1 or self.sharded:
            return objective
        # Every process starts from the same numbers, so there is nothing to broadcast.
        return nn.parallel.DistributedDataParallel(
            objective,
            init_sync=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=may_skip_parameters,
        )

    @contextmanager
    def reducing(self, module: nn.Module, model: nn.Module, last: bool) -> Iterator[None]:
        """Average the gradients over the processes after the last micro-batch alone."""
        if self.sharded:
            model.set_requires_gradient_sync(last)  # type: ignore[operator]
        if isinstance(module, nn.parallel.DistributedDataParallel) and not last:
            with module.no_sync():
                yield
        else:
            yield

    def local(self, tensor: Tensor) -> Tensor:
        """This process's share, as a plain tensor on the same memory."""
        return tensor.to_local() if self.sharded else tensor  # type: ignore[attr-defined]

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

    def gathered(self, shares: Tensor, like: Tensor) -> Tensor:
        """From a stack of this process's shares of tensors like `like`, that of the whole ones."""
        if not self.sharded:
            return shares
        padded = shares.new_zeros(len(shares), -(-len(like) // self.size), *like.shape[1:])
        padded[:, : shares.shape[1]] = shares
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        dist.all_gather(parts, padded)
        return torch.cat(parts, 1)[:, : len(like)]

    def share_of(self, whole: Tensor) -> Tensor:
        """The rows of `whole` that FSDP gives this process."""
        if not self.sharded:
            return whole
        rows = -(-len(whole) // self.size)
        return whole[self.rank * rows : (self.rank + 1) * rows]


def join(options: BackendOptions, device: torch.device) -> World:
    """Join the processes that torchrun started, or start those that `devices` asks for."""
    if not dist.is_initialized():
        if (size := int(os.environ.get("WORLD_SIZE", 1))) > 1:
            follow_leader()
            _connect(os.environ.get(RENDEZVOUS, "env://"), int(os.environ["RANK"]), size, device)
        elif (size := options.devices or 1) > 1:
            present = {"cpu": size, "cuda": torch.cuda.device_count()}.get(device.type, 1)
            if size > present:
                raise UserError(f"--devices {size} is more than the {present} that torch finds.")
            _connect(start_workers(size), 0, size, device)
        else:
            return World()
    size = dist.get_world_size()
    if options.devices not in (None, here := int(os.environ.get("LOCAL_WORLD_SIZE", size))):
        raise UserError(
            f"--devices {options.devices} differs from the {here} processes that were started "
            "on this machine. Leave it out."
        )
    return World(dist.get_rank(), size, size > 1 and options.sharding == "fsdp")


def _connect(rendezvous: str, rank: int, size: int, device: torch.device) -> None:
    # Flags travel over gloo even beside NCCL, so that they do not wait for the GPU.
    transports = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(transports, rendezvous, rank=rank, world_size=size)
    atexit.register(dist.destroy_process_group)
