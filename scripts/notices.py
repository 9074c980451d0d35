"""Prints the licences of the libraries that are built into freshet. Run it in the checkout."""

import json
import re
import subprocess
from pathlib import Path

NOTICE = re.compile(r"(licen[cs]es?|notice|copying|copyright)([-_.].*)?", re.IGNORECASE)
SOURCE_SUFFIXES = {".c", ".h", ".pl", ".py", ".rs", ".sh"}


def output(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def notices_in(folder: Path) -> list[str]:
    """A crate's own, and those of any C library that it carries."""
    paths = sorted(path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern))
    found = (path for path in paths if NOTICE.fullmatch(path.name) and path.suffix not in SOURCE_SUFFIXES)
    return [path.read_text(errors="replace").strip() for path in found if path.is_file()]


def main() -> None:
    # OpenSSL's source is a build dependency.
    tree = output("cargo", "tree", "--locked", "--package", "freshet", "--edges", "no-dev", "--prefix", "none")
    used = {" ".join(line.split()[:2]) for line in tree.splitlines()}
    host = output("rustc", "--print", "host-tuple").strip()
    metadata = json.loads(output("cargo", "metadata", "--locked", "--format-version", "1", "--filter-platform", host))
    users: dict[str, list[str]] = {}
    print("Freshet is built with these libraries.\n")
    for package in metadata["packages"]:
        name = f"{package['name']} v{package['version']}"
        if package["source"] and name in used:
            print(f"{name}: {package['license'] or 'see below'}  {package['repository'] or ''}".rstrip())
            for text in dict.fromkeys(notices_in(Path(package["manifest_path"]).parent)):
                users.setdefault(text, []).append(name)
    for text, names in users.items():
        print(f"\n{'=' * 80}\n{', '.join(names)}\n\n{text}")


if __name__ == "__main__":
    main()
