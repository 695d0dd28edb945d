"""Follows a Dockerfile, as far as ours uses the language, with debootstrap's roots as its bases."""

import fnmatch
import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_LENT_CERTIFICATES = "/run/host-certificates.pem"
_SETTINGS = ("USER", "WORKDIR", "VOLUME", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT", "CMD")


class CheckError(Exception):
    pass


@dataclass
class Image:
    root: Path
    environment: dict[str, str] = field(default_factory=lambda: {"PATH": _PATH})
    settings: dict[str, str] = field(default_factory=dict)  # USER, CMD and the like

    def at(self, path: str) -> Path:
        return self.root / path.lstrip("/")

    def array(self, instruction: str) -> list[str]:
        text = self.settings[instruction]
        return list(json.loads(text[text.index("[") :]))

    def command(
        self, arguments: Sequence[str], user: str = "0:0", volume: Path | None = None
    ) -> list[str]:
        """Runs as process 1, with mounts of its own. With a volume, the root is read-only."""
        mounts = [
            ["--bind", self.root, self.root],
            ["-t", "proc", "proc", self.at("/proc")],
            ["--rbind", "/sys", self.at("/sys")],
            ["-t", "tmpfs", "-o", "size=64m", "shm", self.at("/dev/shm")],
            ["--bind", "/etc/resolv.conf", self.at("/etc/resolv.conf")],
            ["--bind", "/etc/hosts", self.at("/etc/hosts")],
        ]
        environment = self.environment | {
            name: value
            for name, value in os.environ.items()
            if name.startswith("HF_HUB_") or name.lower().endswith("_proxy")
        }
        if certificates := os.environ.get("SSL_CERT_FILE"):  # behind a proxy with its own
            mounts.append(["--bind", certificates, self.at(_LENT_CERTIFICATES)])
            environment |= dict.fromkeys(("SSL_CERT_FILE", "PIP_CERT"), _LENT_CERTIFICATES)
        if volume:
            mounts.append(["--bind", volume, self.at(self.settings["VOLUME"])])
            mounts.append(["-o", "remount,bind,ro", self.root])
        enter = ["chroot", f"--userspec={user}", "--groups=", self.root, "env", "-i"]
        enter += [f"--chdir={self.settings.get('WORKDIR', '/')}"]
        enter += [f"{name}={value}" for name, value in environment.items()]
        steps = [*(["mount", *mount] for mount in mounts), ["exec", *enter, *arguments]]
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        return ["unshare", "--mount", "--pid", "--kill-child", "sh", "-c", script]


def build(context: Path, folder: Path) -> Image:
    """Returns the last stage."""
    stages: dict[str, Image] = {}
    for instruction, rest in _instructions(context / "Dockerfile"):
        print(f"--> {instruction} {rest}", flush=True)
        if instruction == "FROM":
            base, _, name = rest.partition(" AS ")
            stages[name] = image = _start_from(base, folder, f"stage-{len(stages)}")
        elif instruction == "RUN":
            subprocess.run(image.command(["sh", "-c", rest]), check=True)
        elif instruction == "COPY":
            *stage, source, target = rest.split()
            if stage:
                origin = stages[stage[0].removeprefix("--from=")].at(source)
                shutil.copytree(origin, image.at(target), symlinks=True)
            else:
                _copy_context(context / source, image.at(target))
        elif instruction == "ENV":
            for name, _, value in (pair.partition("=") for pair in shlex.split(rest)):
                image.environment[name] = Template(value).substitute(image.environment)
        elif instruction in _SETTINGS:
            image.settings[instruction] = rest
        else:
            raise CheckError(
                f"This script cannot follow {instruction}. Teach it to, in {__file__}."
            )
    return image


def _instructions(dockerfile: Path) -> Iterator[tuple[str, str]]:
    text = re.sub(r"^\s*#.*\n", "", dockerfile.read_text(), flags=re.MULTILINE)
    for line in filter(None, text.replace("\\\n", "").splitlines()):
        instruction, _, rest = line.partition(" ")
        yield instruction, rest.strip()


def _start_from(base: str, folder: Path, name: str) -> Image:
    if not (release := re.fullmatch(r"debian:(\w+)-slim", base)):
        raise CheckError(f"debootstrap cannot stand in for {base}, only for debian:RELEASE-slim.")
    pristine = Image(folder / release[1])
    if not pristine.root.exists():
        bootstrap = ["debootstrap", "--variant=minbase", release[1], str(pristine.root)]
        bootstrap = ["unshare", "--mount", *bootstrap]  # an interruption then leaves no mount
        subprocess.run(bootstrap, stdout=subprocess.DEVNULL, check=True)
        # As in Docker's slim image: no manuals, no translations, and no downloads kept.
        for dropped in ("doc", "info", "locale", "man"):
            shutil.rmtree(pristine.at(f"/usr/share/{dropped}"))
            with pristine.at("/etc/dpkg/dpkg.cfg.d/slim").open("a") as settings:
                settings.write(f"path-exclude /usr/share/{dropped}/*\n")
        clean = "rm -f /var/cache/apt/archives/*.deb /var/cache/apt/*.bin"
        pristine.at("/etc/apt/apt.conf.d/clean").write_text(f'DPkg::Post-Invoke {{ "{clean}"; }};')
        for mount_point in ("/etc/hosts", _LENT_CERTIFICATES):
            pristine.at(mount_point).touch()
    subprocess.run(["cp", "--archive", pristine.root, folder / name], check=True)
    return Image(folder / name)


def _copy_context(context: Path, target: Path) -> None:
    lines = (context / ".dockerignore").read_text().splitlines()
    rules = [line for line in lines if line and not line.startswith("#")]

    def is_ignored(path: Path) -> bool:
        """The last rule that matches the path, or a folder above it, decides."""
        parts = path.relative_to(context).parts
        for rule in reversed(rules):
            pattern = rule.removeprefix("!")
            anywhere, pattern = pattern.startswith("**/"), pattern.removeprefix("**/")
            if "/" in pattern:
                raise CheckError(f"This script cannot follow {rule} in .dockerignore.")
            if fnmatch.filter(parts if anywhere else parts[:1], pattern):
                return not rule.startswith("!")
        return False

    shutil.copytree(
        context,
        target,
        symlinks=True,
        ignore=lambda parent, names: [name for name in names if is_ignored(Path(parent, name))],
    )
