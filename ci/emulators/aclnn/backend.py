"""A backend that passes prefillkit's own calls through ACLNN, so that the gate's cases do."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from ci.emulators.ascend import EmulatedNpu
from prefillkit.ops.runtime.library.abi import DTYPE_CODES, TensorView

from .caller import Caller
from .signatures import CONV, DELTA, ConvArguments, DeltaArguments

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
#: Every tensor is a view that starts this far into its storage.
_OFFSET = 5


def _tensor(view: TensorView, rank: int) -> Tensor:
    shape, strides, dtype = view.shape[:rank], view.stride[:rank], _DTYPES[view.dtype]
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = ctypes.c_char * ((_OFFSET + reach) * dtype.itemsize)
    flat = torch.frombuffer(storage.from_address(view.data - _OFFSET * dtype.itemsize), dtype=dtype)
    return flat.as_strided(shape, strides, _OFFSET)


def _integers(view: TensorView) -> list[int]:
    return _tensor(view, 1).long().tolist() if view.dtype else []


class ThroughAclnn(EmulatedNpu):
    """Serves the calls that the operators' signatures can say, in xLLM's layouts."""

    def __init__(self, caller: Caller, blocks: int) -> None:
        super().__init__("simulator", blocks)
        self.caller = caller

    def run(self, entry: str, args: ctypes.Structure, device: torch.device) -> None:
        self.context(device)
        {"pk_conv1d_qkv": self._convolve, "pk_gated_delta_chunk": self._scan}[entry](args)
        self.calls += 1

    def _convolve(self, args: Any) -> None:
        x, starts = _tensor(args.x, 3), _integers(args.cu_seqlens)
        if len(x) == 1:
            x, starts = x[0], starts or [0, x.shape[1]]
        call = ConvArguments(
            x=x,
            weight=_tensor(args.weight, 2).T,
            bias=_tensor(args.bias, 1) if args.bias.dtype else None,
            convStates=_tensor(args.conv_states, 3).mT,
            queryStartLoc=starts,
            cacheIndices=_integers(args.cache_indices),
            initialStateMode=_integers(args.has_initial_state),
            numAcceptedTokens=_integers(args.num_accepted_tokens),
            padSlotId=args.pad_slot_id,
            runMode=args.all_have_state,
            qDim=args.q_dim,
            kDim=args.k_dim,
            vDim=x.shape[-1] - args.q_dim - args.k_dim,
            headDim=args.head_dim,
            y=_tensor(args.out, 1).view(x.shape).fill_(torch.nan),
        )
        self.caller.call(CONV, call)

    def _scan(self, args: Any) -> None:
        batch, tokens = args.q.shape[:2]
        starts = _integers(args.cu_seqlens) or [n * tokens for n in range(batch + 1)]
        q, k, v, out = (_tensor(view, 4) for view in (args.q, args.k, args.v, args.out))
        g, beta = _tensor(args.g, 3), _tensor(args.beta, 3)
        q, k, v, g, beta, out = (t.flatten(0, 1)[None] for t in (q, k, v, g, beta, out))
        resumes = bool(args.initial_state.dtype)
        call = DeltaArguments(
            *(q, k, v, g, beta),
            cuSeqlens=torch.tensor(starts, dtype=torch.int32),
            initialState=_tensor(args.initial_state, 4) if resumes else None,
            hasInitialState=resumes,
            out=out.fill_(torch.nan),
            finalState=_tensor(args.final_state, 4).flatten(0, 1).fill_(torch.nan),
        )
        self.caller.call(DELTA, call)
        # As xLLM does, which rounds once more.
        out.mul_(args.scale)
