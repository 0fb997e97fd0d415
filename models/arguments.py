"""The declared list of what becomes of each argument of a forward that we replace."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Arguments:
    """A name in none of these lists is unknown. It goes to the stock code, and is never dropped."""

    #: Our code does with these what the stock code does.
    honoured: Collection[str]
    #: These are passed along to every module, and have no effect in the one that we replace.
    inert: Collection[str] = ()
    #: Neither our code nor the stock code may be given these, each for its reason.
    refused: Mapping[str, str] = field(default_factory=dict)

    def for_stock(self, given: Mapping[str, object]) -> list[str]:
        """The names that only the stock code can take. A None counts as not given."""
        names = [name for name, value in given.items() if value is not None]
        for name in names:
            if name in self.refused:
                raise ValueError(f"{name} is not supported: {self.refused[name]}")
        return [name for name in names if name not in self.honoured and name not in self.inert]
