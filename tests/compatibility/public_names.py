"""Gathers the public functions and classes as its own, for griffe to inspect. From the source
alone, it would miss those that a wrapper makes, or that share their module's name."""

import importlib as _importlib
import inspect as _inspect

#: The previous release leaves them out of `__all__`.
_LAZY = {".distributed": ["MtpDraft", "generate_speculative"]}

for _suffix in ("", ".ops", ".ops.reference", ".compat", ".distributed"):
    _module = _importlib.import_module(f"prefillkit{_suffix}")
    for _name in (*_module.__all__, *_LAZY.get(_suffix, ())):
        if callable(_found := getattr(_module, _name)):
            globals()[f"prefillkit{_suffix}.{_name}".replace(".", "_")] = _found
            for _part in map(_inspect.unwrap, (_found, *vars(_found).values())):
                if _inspect.isfunction(_part) or _part is _found:
                    _part.__module__ = __name__
