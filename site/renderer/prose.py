"""Finds things in Markdown without mistaking code or maths for prose."""

import re
from collections.abc import Callable

from markdown.extensions.toc import slugify

FENCE = r"^[ ]*(?P<fence>`{3,})(?P<info>[^`\n]*)\n(?P<body>[\s\S]*?)^[ ]*(?P=fence)[ ]*$"
CODE = FENCE + r"|(?P<ticks>`+)[^`](?:[^\n]|\n(?!\n))*?(?P=ticks)"
MATHS = r"\$\$[\s\S]+?\$\$|\$[^$\n]+\$"

FIELD = r"\{\{\s(?P<field>[\s\S]+?)\s\}\}"
HEADING = r"^(?P<level>#{1,6}) +(?P<title>.+?) *$"
LINK = r"\]\((?P<target>[^()\s]+)\)"


def substitute(
    pattern: str, replace: Callable[[re.Match[str]], str], text: str, *, skip: str = CODE
) -> str:
    """re.sub, outside whatever matches skip."""
    either = re.compile(f"(?P<skipped>{skip})|{pattern}", re.MULTILINE)
    return either.sub(lambda found: found["skipped"] or replace(found), text)


def find(pattern: str, group: str, text: str) -> list[str]:
    """This group of every match outside code."""
    matches = re.finditer(f"(?:{CODE})|{pattern}", text, re.MULTILINE)
    return [found[group] for found in matches if found[group]]


def relink(text: str, resolve: Callable[[str], str]) -> str:
    """Rewrites the target of every link that has no scheme."""

    def replace(link: re.Match[str]) -> str:
        outside = re.match(r"[a-z]+:", link["target"])
        return link[0] if outside else f"]({resolve(link['target'])})"

    return substitute(LINK, replace, text, skip=f"{CODE}|{MATHS}")


def braced_colours(text: str) -> str:
    """Rewrites {\\color{c} x y} as {\\color{c}{x y}}, which every MathJax reads alike.

    In MathJax 2, \\color takes what it colours as a second argument.
    """

    def rewrite(maths: re.Match[str]) -> str:
        tex = maths[0]
        for colour in reversed(list(re.finditer(r"\{\\color\{[^}]*\}", tex))):
            start, depth = colour.end(), 1
            for sign in re.finditer(r"\\.|[{}]", tex[start:]):
                depth += {"{": 1, "}": -1}.get(sign[0], 0)
                if depth == 0:
                    end = start + sign.start()
                    tex = f"{tex[:start]}{{{tex[start:end].lstrip(' ')}}}{tex[end:]}"
                    break
        return tex

    return substitute(MATHS, rewrite, text)


def slug(heading: str) -> str:
    """The anchor that the site gives this heading."""
    return slugify(heading, "-")


def fenced(code: str, info: str) -> str:
    """A code block that nothing in the code can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{info}\n{code.rstrip()}\n{fence}"
