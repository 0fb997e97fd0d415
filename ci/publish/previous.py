"""Finding the previous release of a wheel, in a folder or on an index."""

from collections.abc import Iterable
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version
from pypi_simple import DistributionPackage

from ..build.wheel import Wheel
from .index import Index


def _newest_before(wheel: Wheel, names: Iterable[str]) -> str | None:
    earlier = []
    for name in names:
        try:
            project, version, _, tags = parse_wheel_filename(name)
        except InvalidWheelFilename:
            continue
        same_machine = any(tag.platform.endswith(f"_{wheel.machine}") for tag in tags)
        released_before = version < Version(wheel.version) and not version.is_prerelease
        if project == wheel.variant.project and same_machine and released_before:
            earlier.append((version, name))
    return max(earlier)[1] if earlier else None


def previous_on(index: Index, wheel: Wheel) -> DistributionPackage | None:
    listing = index.listing(wheel.variant.project)
    name = _newest_before(wheel, (name for name, each in listing.items() if not each.is_yanked))
    return listing[name] if name else None


def fetch_previous(wheel: Wheel, place: Index | Path, folder: Path) -> Path | None:
    """A download goes to `folder`."""
    if isinstance(place, Path):
        name = _newest_before(wheel, (path.name for path in place.iterdir()))
        return place / name if name else None
    if package := previous_on(place, wheel):
        return place.download(package, folder)
    return None
