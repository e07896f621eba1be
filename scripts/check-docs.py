"""Checks the manual: each link between its pages leads somewhere, and each block of Rust compiles.

A block is a program, or the body of a function that returns `hotloop::Result<()>`. It is type-checked against what Clippy leaves
in the target folder.
"""

import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
CLIPPY = "cargo clippy --workspace --all-targets --all-features --locked --message-format=json-render-diagnostics -- -D warnings"


def prose(page: Path) -> str:
    return FENCED.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> Iterator[str]:
    for link in re.findall(r"\]\(([^):]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or anchor and anchor not in anchors(target):
            yield f"the link {link} leads nowhere"


def libraries() -> list[str]:
    """rustc's arguments for the crates that users depend on."""
    found = []
    for line in subprocess.check_output(CLIPPY.split(), cwd=ROOT, text=True).splitlines():
        built = json.loads(line)
        name = built.get("target", {}).get("name")
        if name in ("hotloop", "hotloop_lm") and built["target"]["kind"] == ["lib"] and not built["profile"]["test"]:
            file = Path(built["filenames"][0])
            found += [f"--extern={name}={file}", f"-Ldependency={file.parent}"]
    return found


def broken_blocks(page: Path, externs: list[str]) -> Iterator[str]:
    for language, code in FENCED.findall(page.read_text()):
        if language != "rust":
            continue
        program = code if "fn main" in code else f"fn main() -> hotloop::Result<()> {{\n{code}\nOk(())\n}}"
        with tempfile.TemporaryDirectory() as out:
            rustc = ["rustc", "-", "--edition=2024", "--emit=metadata", "--cap-lints=allow", f"--out-dir={out}", *externs]
            result = subprocess.run(rustc, input=program, capture_output=True, text=True, check=False)
        if result.returncode:
            yield f"a block does not compile:\n{result.stderr}"


def main() -> None:
    pages, externs = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), libraries()
    problems = [
        f"{page.relative_to(ROOT)}: {own}" for page in pages for own in (*broken_links(page), *broken_blocks(page, externs))
    ]
    raise SystemExit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
