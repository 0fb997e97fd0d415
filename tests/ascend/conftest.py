import ctypes

import pytest
import torch

from ci.environments import ROOT
from prefillkit.ops.runtime.library.abi import argument_struct, describe

MOVE = "pk_private_move_slots"


@pytest.fixture(scope="session")
def move_slots():
    """Calls the kernel that moves slots, and returns the slots to resume from."""
    struct = argument_struct(ROOT / "ops/composite/abi.h", MOVE)

    def run(npu, states, source, reads, writes, lengths, moves_all=False):
        tensors = {
            "states": states,
            "source": source,
            "read_indices": torch.tensor(reads),
            "write_indices": torch.tensor(writes, dtype=torch.int32),
            "cu_seqlens": torch.tensor([0, *lengths]).cumsum(0),
            "out": torch.empty(len(reads), dtype=torch.int32),
        }
        args = struct(ctypes.sizeof(struct), tokens=sum(lengths), moves_all=moves_all)
        for name, tensor in tensors.items():
            describe(tensor, args, getattr(struct, name).offset)
        npu.run(MOVE, args, states.device)
        return tensors["out"].tolist()

    return run
