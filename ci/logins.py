"""Keeping logins off unencrypted connections and out of messages."""

import ipaddress
import os
import re
import sys
from urllib.parse import urlsplit

_TOOLS = ("PIP_", "UV_", "CONDA_")
_ADDRESS = re.compile(r"https?://\S+", re.I)


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_private(url: str) -> bool:
    """Whether nobody on the way can read or change what goes to `url`."""
    return urlsplit(url).scheme == "https" or is_loopback(url)


def _mirrors() -> list[tuple[str, str]]:
    settings = ((name, value) for name, value in os.environ.items() if name.startswith(_TOOLS))
    return [(name, url) for name, value in settings for url in _ADDRESS.findall(value)]


def exposed_mirror() -> str | None:
    """What is wrong, if a mirror's address would send its login unencrypted."""
    for name, url in _mirrors():
        if "@" in url and not name.endswith("_PROXY") and not is_private(url):
            return f"{name} holds a login for an http:// address, expected https://"
    return None


def redacted(text: str) -> str:
    """A mirror's whole address goes, because some have a token in the path."""
    for name, url in _mirrors():
        place = url.partition("://")[2].rpartition("@")[2].rstrip("/")
        text = text.replace(place, f"${name}")
    return re.sub(r"(?<=://)[^/\s]*@", "***@", text)


if __name__ == "__main__":
    sys.exit(exposed_mirror())
