"""Run the checks, and print what they found."""

from __future__ import annotations

import json
import os
import sys
from collections import defaultdict

from verl_sglang_fast.cli.doctor.checks import check_node, check_python, seams, uv_left_out
from verl_sglang_fast.cli.doctor.cluster import check_cluster
from verl_sglang_fast.cli.doctor.findings import Finding


def run_doctor(address: str | None, as_json: bool, py_executable: str | None = None, with_seams: bool = False) -> bool:
    """Returns whether no check failed."""
    print("Checking, which takes a minute or two.", file=sys.stderr)
    if address is not None:
        nodes = check_cluster(address, py_executable)
    else:
        nodes = {"this machine": check_python(py_executable) if py_executable else list(check_node())}
    checked_uvs = address is None and "UV_RUN_RECURSION_DEPTH" in os.environ  # which `uv run` sets
    if not py_executable and not checked_uvs:
        nodes = {name: findings + uv_left_out() for name, findings in nodes.items()}
    if with_seams:
        nodes.setdefault("this machine", []).extend(seams())
    if as_json:
        plain = {}
        for name, findings in nodes.items():
            plain[name] = [found._asdict() for found in findings]
        print(json.dumps(plain, indent=2))
    else:
        print(report(nodes))
    return not any(found.status == "failed" for findings in nodes.values() for found in findings)


def report(nodes: dict[str, list[Finding]]) -> str:
    """A finding that all nodes share is given once."""
    where: dict[Finding, list[str]] = defaultdict(list)
    for name, findings in nodes.items():
        for found in findings:
            where[found].append(name)
    order = list(dict.fromkeys(found.check for found in where))
    lines = []
    for found, names in sorted(where.items(), key=lambda item: order.index(item[0].check)):
        place = "" if len(nodes) == 1 else f" on all {len(nodes)} nodes"
        place = place if len(names) == len(nodes) else f" on {', '.join(names)}"
        lines.append(f"{found.status:8}{found.check}{place}: {found.detail}")
        if found.remedy:
            lines.append(f"{'':8}{found.remedy}")
    return "\n".join(lines)
