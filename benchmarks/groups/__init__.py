"""A group is measured as a whole, and gives rows of one table. The most important come first."""

#: Each names a function that takes the number of rounds and gives the rows.
GROUPS = {
    "prefill-0.8B": "prefill:small",
    "prefill-27B": "prefill:large",
    "engines": "engines:beside_vllm",
    "serving": "engines:inside_vllm",
    "operators": "operators:beside_torch",
    "prefixes": "qwen:prefixes",
    "training": "qwen:training",
    "deepseek-v4": "deepseek_v4:rows",
    "ranks": "ranks:rows",
    "peers": "operators:beside_peers",
    "batches": "qwen:batches",
    "prefill-35B": "prefill:experts",
    "llama.cpp": "engines:llama_cpp",
    "memory": "memory:rows",
    "int8": "int8:rows",
}
