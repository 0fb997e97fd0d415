"""Stage the source tree of a plugin wheel."""

import argparse
from pathlib import Path

from ...variants import variant_named
from . import stage

parser = argparse.ArgumentParser(prog="python -m ci.build.plugins", description=__doc__)
parser.add_argument("variant", help="a name from ci/variants.toml")
parser.add_argument("destination", type=Path)
parser.add_argument("--source", type=Path, default=Path(), help="a checkout or an unpacked sdist")
options = parser.parse_args()
try:
    stage(variant_named(options.variant), options.source, options.destination)
except (OSError, ValueError) as error:
    parser.error(str(error))
