"""Addresses that work away from the repository: on an index's page, and in a release's notes."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urljoin, urlsplit

from ..toml import read_toml

# Code comes first, so that nothing in it is taken for a link.
_CODE_OR_LINK = re.compile(
    r"^ *(?P<fence>```+|~~~+).*?^ *(?P=fence)"
    r"|(?P<ticks>`+)(?:(?!\n\n).)+?(?P=ticks)"
    r"|(?:(?P<image>!\[[^\]]*)?\]\(|^\[[^\]^\n]+\]: +)(?P<target>[^\s()<>]+)",
    re.M | re.S,
)


@dataclass(frozen=True)
class Links:
    """To the files of a repository, as they are at a tag."""

    repository: str
    tag: str

    def to(self, path: str, view: str = "blob") -> str:
        return urljoin(f"{self.repository}/{view}/{self.tag}/", path.lstrip("/"))

    def made_absolute(self, markdown: str) -> str:
        """`markdown` is from a file in the repository's root."""

        def rewritten(found: re.Match[str]) -> str:
            target = found["target"]
            if not target or target.startswith(("#", "//")) or urlsplit(target).scheme:
                return found[0]
            address = self.to(target, "raw" if found["image"] else "blob")
            return found[0].removesuffix(target) + address

        return _CODE_OR_LINK.sub(rewritten, markdown)

    def write_into(self, project: Path) -> None:
        """Change an unpacked sdist's README, and give it URLs unless it has its own."""
        readme, pyproject = project / "README.md", project / "pyproject.toml"
        readme.write_text(self.made_absolute(readme.read_text("utf-8")), "utf-8")
        if "urls" not in read_toml(pyproject)["project"]:
            urls = {
                "Source": self.repository,
                "Documentation": self.to("docs", "tree"),
                "Changelog": self.to("CHANGELOG.md"),
                "Issues": f"{self.repository}/issues",
            }
            table = "".join(f"{name} = {json.dumps(url)}\n" for name, url in urls.items())
            with pyproject.open("a", encoding="utf-8") as file:
                file.write(f"\n[project.urls]\n{table}")
