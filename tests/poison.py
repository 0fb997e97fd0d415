"""Fresh memory is often zero, or holds the last call's right answer. All ones is NaN, or -1."""

import ctypes

from ci.emulators.cpu.relayed import extent
from prefillkit.ops.transpose_quant.native import padded


def outputs(args):
    """The address and bytes of each result that a call must write in full."""
    names = [name for name, _ in args._fields_]
    for name in {"out", "final_state", "mixing", "lse", *(f"grad_{n}" for n in names)}.intersection(
        names
    ):
        yield getattr(args, name).data, extent(getattr(args, name))
    if getattr(args, "experts", 0):
        for n, rows in enumerate(padded(args.tokens_per_expert[: args.experts])):
            size = rows * args.x.shape[1]
            yield from ((args.outs[n], size), (args.scales[n], size // 32))


def poisoning(launch):
    def poisoned(backend, entry, args, context):
        # This raises for a call that is not valid, whose addresses cannot be trusted.
        scratch = min(backend.workspace_bytes(entry, args, context), context.workspace_bytes)
        for address, size in ((context.workspace, scratch), *outputs(args)):
            ctypes.memset(address, 0xFF, size)
        launch(backend, entry, args, context)

    return poisoned
