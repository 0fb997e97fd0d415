"""Addresses that work away from the repository: on an index's page, and in a release's notes."""

import re
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path

from ..toml import read_toml

#: What follows a link's text, up to a relative target. `calls[0](x)` is code, and no link.
_TO_RELATIVE = r"\]\()(?!#|//|\w+:)\.?/?"
_README_PLUGIN = """
[tool.scikit-build.metadata.readme]
provider = "scikit_build_core.metadata.fancy_pypi_readme"

[tool.hatch.metadata.hooks.fancy-pypi-readme]
content-type = "text/markdown"
fragments = [{{ path = "README.md" }}]
substitutions = [{}]
"""


@dataclass(frozen=True)
class Links:
    """To the files of a repository, as they are at a tag."""

    repository: str
    tag: str

    def to(self, path: str, view: str = "blob") -> str:
        return f"{self.repository}/{view}/{self.tag}/{path}"

    @property
    def _substitutions(self) -> dict[str, str]:
        return {
            rf"(!\[[^\]]*{_TO_RELATIVE}": rf"\1{self.to('', 'raw')}",
            rf"((?<![\w`])\[(?:[^\[\]]|\[[^\]]*\])*{_TO_RELATIVE}": rf"\1{self.to('')}",
        }

    def made_absolute(self, markdown: str) -> str:
        for pattern, replacement in self._substitutions.items():
            markdown = re.sub(pattern, replacement, markdown)
        return markdown

    def write_into(self, pyproject: Path) -> None:
        """Have hatch-fancy-pypi-readme rewrite the README's links, and add URLs if it has none."""
        text = pyproject.read_text("utf-8").replace('readme = "README.md"', 'dynamic = ["readme"]')
        rule = "{{ pattern = '{}', replacement = '{}' }}"
        text += _README_PLUGIN.format(", ".join(starmap(rule.format, self._substitutions.items())))
        if "urls" not in read_toml(pyproject)["project"]:
            urls = {
                "Source": self.repository,
                "Documentation": self.to("docs", "tree"),
                "Changelog": self.to("CHANGELOG.md"),
                "Issues": f"{self.repository}/issues",
            }
            text += "\n[project.urls]\n" + "".join(f'{k} = "{url}"\n' for k, url in urls.items())
        pyproject.write_text(text, "utf-8")
