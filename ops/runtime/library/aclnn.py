"""Where a CANN plugin keeps its ACLNN operators."""

from importlib.resources import files
from pathlib import Path

from .plugins import Plugin


def custom_opp_path(plugin: Plugin) -> Path | None:
    """The plugin's entry for ASCEND_CUSTOM_OPP_PATH, or None if it has no ACLNN operators."""
    package = Path(str(files(plugin.package) / "opp"))
    return package if (package / "op_api/lib/libcust_opapi.so").is_file() else None
