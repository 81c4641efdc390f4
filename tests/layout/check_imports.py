"""Check that each crate imports only the crates that it may, and that its modules form no cycle.

A crate's root comment ends with `May import: a, b.` or `May import: nothing.`, without `coord-`.
"""

import graphlib
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[2]


def crate_problems(crate: Path, root: str) -> Iterator[str]:
    comment = " ".join(line[3:].strip() for line in root.splitlines() if line.startswith("//!"))
    allowed = re.search(r"May import: ([^.]*)\.", comment)
    if not allowed:
        yield "its root comment has no `May import: ...` sentence"
        return
    for name in tomllib.loads((crate / "Cargo.toml").read_text()).get("dependencies", {}):
        if name.startswith("coord-") and name.removeprefix("coord-") not in re.findall(r"\w+", allowed[1]):
            yield f"it imports {name}, which its root comment does not allow"


def first_names(code: str, prefix: str) -> set[str]:
    """The names that follow `prefix::`, alone or in braces."""
    names = set(re.findall(rf"\b{prefix}::(\w+)", code))
    for group in re.findall(rf"\b{prefix}::\{{([^;]*)\}};", code):
        names.update(re.findall(r"(?:^|,)\s*(\w+)", re.sub(r"\{[^}]*\}", "", group)))
    return names


def module_problems(source: Path, root: str) -> Iterator[str]:
    """Looks at the top-level modules, since the files within one share a subject. Tests may import all."""
    graph: dict[str, set[str]] = {
        name: set() for name in re.findall(r"\bmod (\w+);", root) if name != "tests"
    }
    owners = {name: name for name in graph}
    for module, items in re.findall(r"\buse (\w+)::([^;]*);", root):
        owners |= {
            item: module for item in re.findall(r"\w+", items) if module in graph and item not in graph
        }
    for module, imports in graph.items():
        for file in [*source.glob(f"{module}.rs"), *source.glob(f"{module}/**/*.rs")]:
            code = re.sub(r"//.*", "", file.read_text().partition("#[cfg(test)]\nmod tests {")[0])
            names = first_names(code, "crate") if file.stem != "tests" else set()
            imports.update(owners[name] for name in names if owners.get(name, module) != module)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield "its modules import each other: " + " -> ".join(reversed(error.args[1]))


def main() -> None:
    members = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["members"]
    problems = []
    for crate in sorted(crate for pattern in members for crate in ROOT.glob(pattern)):
        root = next(
            file for file in (crate / "src/lib.rs", crate / "src/main.rs") if file.exists()
        ).read_text()
        found = [*crate_problems(crate, root), *module_problems(crate / "src", root)]
        problems += [f"{crate.relative_to(ROOT)}: {problem}" for problem in found]
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
