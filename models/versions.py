"""Which releases of transformers the fused layers work with."""

# The adapters and `patch` write transformers' caches, whose layout changes between releases.
TRANSFORMERS_SERIES = "5.27"


def check_transformers_version() -> None:
    """Call this before importing an adapter, which another release may break on import."""
    install = "pip install 'prefillkit[transformers]'"
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}: {install}", name=error.name) from error
    if not transformers.__version__.startswith(f"{TRANSFORMERS_SERIES}."):
        raise RuntimeError(
            f"transformers is {transformers.__version__}, expected {TRANSFORMERS_SERIES}.x: "
            f"{install}"
        )
