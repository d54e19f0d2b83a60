"""The `link` argument, for the families that have one."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from jaxreg.data.settings import check_choice
from jaxreg.families.base import Family
from jaxreg.families.links import LINKS, Link


@dataclass(frozen=True)
class LinkedFamily(Family):
    """A family with a `link`, which is by default the identity for a `Curve`."""

    link: str | None = None

    link_names: ClassVar[tuple[str, ...]]
    """The links of a linear model, with the default first."""

    def __post_init__(self) -> None:
        if self.link is not None:
            check_choice("link", self.link, dict.fromkeys((*self.link_names, "identity")))

    def __repr__(self) -> str:
        argument = "" if self.link is None else f"link={self.link!r}"
        return f"{type(self).__name__}({argument})"

    @property
    def link_function(self) -> Link:
        return LINKS[self.link or self.link_names[0]]

    def resolve_link(self, is_linear: bool) -> Self:
        link = self.link or (self.link_names[0] if is_linear else "identity")
        if is_linear and link not in self.link_names:
            raise ValueError(
                f"With `link={link!r}` a line can leave the range of the mean. Write it as a "
                "`Curve`, whose `start` and `bounds` keep it inside."
            )
        return replace(self, link=link)
