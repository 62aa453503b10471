"""What can be learned about a Python file without running it."""

import ast
from pathlib import Path

from nanofuture.flags import UserError


def nodes_of(path: Path) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(path.read_bytes(), path)))
    except SyntaxError as error:
        raise UserError(f"{error.filename or path}, line {error.lineno}: {error.msg}") from error


def imports_of(path: Path) -> list[str]:
    """The top-level modules that it imports, wherever in the file."""
    names = []
    for node in nodes_of(path):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return [name.partition(".")[0] for name in names]
