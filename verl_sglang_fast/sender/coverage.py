"""One warning for the parameters that no sync writes, on whichever engine ranks."""

from __future__ import annotations

from collections import defaultdict


def coverage_warning(unwritten: list[list[str] | None]) -> str | None:
    """`unwritten` has an entry for each rank, which is None if its dry run failed."""
    ranks_of: dict[str, list[int]] = defaultdict(list)
    for rank, names in enumerate(unwritten):
        for name in names or ():
            ranks_of[name].append(rank)
    names_of: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for name, ranks in ranks_of.items():
        names_of[tuple(ranks)].append(name)

    def where(ranks: tuple[int, ...]) -> str:
        return "" if len(ranks) == len(unwritten) else f" (on rank {', '.join(map(str, ranks))})"

    findings = []
    if names_of:
        groups = "; ".join(", ".join(names) + where(ranks) for ranks, names in names_of.items())
        findings.append(f"by a dry run, the trainer has nothing for {groups}")
    if unknown := tuple(rank for rank, names in enumerate(unwritten) if names is None):
        findings.append(f"the loader's dry run failed{where(unknown)}, so a sync may leave out any parameter")
    if not findings:
        return None
    return (
        f"sglang_fast: {'; '.join(findings)}. What no sync writes keeps the values that SGLang started with: "
        "random ones, under load_format=dummy"
    )
