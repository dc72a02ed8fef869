"""What the test hosts would download, had they a route out."""

import shutil
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from deploy.hosts import HOME
from packaging.requirements import Requirement
from support import ROOT, python


def check_out(folder):
    """The repository as a user has it, with a freshly built wheel."""
    for name in ("cluster", "experiments", "workloads"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    built = python("-m", "hatchling", "build", "-t", "wheel", "-d", folder / "dist", cwd=ROOT)
    assert built.returncode == 0, built.stderr


def preinstall(host, folder, requirements):
    """An environment with these requirements and theirs, and no more. It lacks coded-exec itself."""
    target = host.home / folder
    venv.create(target, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(target)}))
    # Links in a folder outside the environment, from which pip would never remove anything.
    links = host.home / "site-packages"
    links.mkdir()
    (site / "links.pth").write_text(f"{HOME}/site-packages\n")
    for name in _closure(["pip", *requirements]) - {"coded-exec"}:
        distribution = metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (links / top).exists():
                (links / top).symlink_to(distribution.locate_file(top))
    for program, module in (("pip", "pip._internal.cli.main"), ("ray", "ray.scripts.scripts")):
        script = target / "bin" / program
        script.write_text(
            f"#!{HOME}/{folder}/bin/python\nfrom {module} import main\nraise SystemExit(main())\n"
        )
        script.chmod(0o755)


def _closure(requirements):
    seen, pending = set(), list(map(Requirement, requirements))
    while pending:
        wanted = pending.pop()
        for extra in {"", *wanted.extras}:
            if (wanted.name, extra) not in seen:
                seen.add((wanted.name, extra))
                needs = map(Requirement, metadata.requires(wanted.name) or [])
                pending += [
                    need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})
                ]
    return {name for name, _ in seen}
