"""The operators' arguments, with xllm-ops' names and in its order."""

from typing import NamedTuple

from .caller import Argument

CONV, DELTA, PREFILL = "aclnnCausalConv1dQkv", "aclnnMegaChunkGdn", "aclnnMegaGdnPrefillOp"


class ConvArguments(NamedTuple):
    x: Argument = None
    weight: Argument = None
    bias: Argument = None
    convStates: Argument = None
    queryStartLoc: Argument = None
    cacheIndices: Argument = None
    initialStateMode: Argument = None
    numAcceptedTokens: Argument = None
    activationMode: int = 2
    padSlotId: int = -1
    runMode: int = 0
    qDim: int = 0
    kDim: int = 0
    vDim: int = 0
    headDim: int = 128
    y: Argument = None


class DeltaArguments(NamedTuple):
    q: Argument = None
    k: Argument = None
    v: Argument = None
    g: Argument = None
    beta: Argument = None
    maskLower: Argument = None
    maskFull: Argument = None
    minusIdentity: Argument = None
    cuSeqlens: Argument = None
    initialState: Argument = None
    numMatrices: int = 0
    hasInitialState: bool = False
    out: Argument = None
    gSum: Argument = None
    gT: Argument = None
    betaT: Argument = None
    a: Argument = None
    aInvF32: Argument = None
    aInv: Argument = None
    w: Argument = None
    u: Argument = None
    h: Argument = None
    vNew: Argument = None
    finalState: Argument = None


class PrefillArguments(NamedTuple):
    mixedQkv: Argument = None
    b: Argument = None
    a: Argument = None
    z: Argument = None
    convWeight: Argument = None
    convState: Argument = None
    aLog: Argument = None
    dtBias: Argument = None
    convStateReadIndices: Argument = None
    convStateWriteIndices: Argument = None
    ssmStateReadIndices: Argument = None
    ssmStateWriteIndices: Argument = None
    ssmCache: Argument = None
    maskLower: Argument = None
    maskFull: Argument = None
    minusIdentity: Argument = None
    cuSeqlens: Argument = None
    normWeight: Argument = None
    fftsAddr: int = 0
    numMatrices: int = 0
    normOutput: Argument = None
    convStateOut: Argument = None
    ssmCacheOut: Argument = None


SIGNATURES = {CONV: ConvArguments, DELTA: DeltaArguments, PREFILL: PrefillArguments}
