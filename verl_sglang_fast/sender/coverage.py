"""Judge what the engine's ranks say of the parameters that no sync writes."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from verl_sglang_fast.errors import SyncError, name_some
from verl_sglang_fast.layout.manifest import Spec
from verl_sglang_fast.layout.provenance import Piece, Ref
from verl_sglang_fast.transport.messages import LoaderTraced
from verl_sglang_fast.transport.rank_group import RankGroup


def check_coverage(group: RankGroup, traced: LoaderTraced, manifest: list[Spec], unexported: Collection[str]) -> str:
    """A collective. `unexported` are the parameters that this rank trains and its export lacks.

    The files may serve only for what is not trained, since their values never change. Returns a line for the log.
    """
    own = traced.uncovered
    from_files, valueless = (_of_all_ranks(group, names) for names in (own.from_files, own.valueless))
    if from_files:
        loaded = _loaded_anywhere(group, traced.wanted, manifest)
        lost = _of_all_ranks(group, [*unexported, *(name for name in own.not_in_files if name not in loaded)])
        with group.raise_on_all_ranks():
            if lost:
                raise SyncError(
                    f"no sync writes the engine's {name_some(from_files)}, and no copy of the trainer's "
                    f"{name_some(lost)} reaches an engine. So with the files' values, the engine may not follow the "
                    "training. The export and SGLang's loader disagree on this model: use other releases of them, or "
                    "another trainer."
                )
    findings = []
    if from_files:
        findings.append(f"the trainer lacks {name_some(from_files)}, which the engine takes from the model's files")
    if valueless:
        findings.append(f"nothing has a value for {name_some(valueless)}, so the job stops if a forward pass uses it")
    return "; ".join(findings)


def _of_all_ranks(group: RankGroup, own: list[str]) -> list[str]:
    return list(dict.fromkeys(name for names in group.all_gather(own) for name in names))


def _loaded_anywhere(group: RankGroup, wanted: Mapping[str, list[Piece]], manifest: list[Spec]) -> set[str]:
    here = {origin.tensor for pieces in wanted.values() for origin, _ in pieces if isinstance(origin, Ref)}
    anywhere = group.any_rank(np.array([spec.name in here for spec in manifest], dtype=bool))
    return {spec.name for spec, loaded in zip(manifest, anywhere, strict=True) if loaded}
