"""Run by torchrun for test_language_model.py: each process takes half of the batch."""

import sys
from pathlib import Path

import torch
import torch.distributed as distributed

from models import next_token_loss, small_model

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    distributed.init_process_group("gloo")
    rank, (weights, tokens) = distributed.get_rank(), torch.load(folder / "given.pt")
    model = small_model()
    model.load_state_dict(weights)
    parallel, half = torch.nn.parallel.DistributedDataParallel(model), tokens.chunk(2)[rank]
    for _ in range(2):  # A second step raises if the first left any parameter without a gradient.
        model.zero_grad()
        next_token_loss(parallel(half), half).backward()
    torch.save({name: p.grad for name, p in model.named_parameters()}, folder / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()
