"""Real machines, against hwloc's answers."""

import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from llmserve_planner.topology import read_machine
from tests.planner.plans import plan_for


def test_every_capture_equals_hwloc_and_gets_a_valid_plan(shared):
    archives = sorted((shared / "topologies").glob("*.tar.gz"))
    assert len(archives) >= 16
    for archive in archives:
        name = archive.name.removesuffix(".tar.gz")
        # Thousands of tiny files each: in memory and with tar itself, they unpack far faster.
        with TemporaryDirectory(dir="/dev/shm") as sysroot:
            subprocess.run(["tar", "-xzf", archive, "-C", sysroot], check=True)
            machine = read_machine(Path(sysroot))

        expected = json.loads(archive.with_name(f"{name}.expected.json").read_text())
        del expected["about"]
        summary = machine.summary()
        assert {key: summary[key] for key in expected} == expected, name
        plan_for(machine)
