"""All that one inspection found, as plain data, and how any of its text is made safe to show."""

from dataclasses import dataclass

from nanofuture.infer.inspection.view import Panel


@dataclass
class Token:
    id: int
    spelled: str  # by itself
    text: str  # what it adds to the text: nothing, if it leaves a character unfinished

    @property
    def name(self) -> str:
        """With the character that it completes, if that began in an earlier token."""
        whole = f" ({visible(self.text)})" if self.text not in ("", self.spelled) else ""
        return visible(self.spelled) + whole


@dataclass
class Graph:
    """A path-star question, and how the model does at each node of the path over many others."""

    arms: list[str]  # each from the start outwards
    path: str
    tested: int  # graphs
    right: list[float]  # for each node of the path: how often it is the likeliest, given the true nodes before it
    probability: list[float]  # and its mean probability


@dataclass
class Findings:
    objective: str
    tokens: list[Token]
    first: int  # the first position that the model is trained to predict from: on a task, its question's last
    panels: list[Panel]
    graph: Graph | None = None


def inert(text: str, keep: str = "") -> str:
    """Codes that a terminal would obey, or that would reorder a line, are written out as escapes."""
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def visible(text: str) -> str:
    """For a token on its own, whose blanks must show too."""
    return inert(text.replace(" ", "␣").replace("\n", "↵"))
