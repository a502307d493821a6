"""The `verl-sglang-fast` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from verl_sglang_fast import ROLLOUT_NAME
from verl_sglang_fast.errors import ConfigError


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 on success, 1 if the run failed, 2 for bad input, 128 + N after signal N."""
    args = _parser().parse_args(argv)
    try:
        return _run(args)
    except ConfigError as error:
        print(f"verl-sglang-fast: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _run(args: argparse.Namespace) -> int:
    from verl_sglang_fast.versions import check_versions

    check_versions(also_needed=("megatron-core", "megatron-bridge"))
    from verl_sglang_fast.portable.supervisor import Failed

    try:
        if args.command == "demo":
            from verl_sglang_fast.demo.run import run_demo

            run_demo(args.rollout, args.steps)
        else:
            os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it warns as it is imported
            from verl_sglang_fast.bench.run import run_bench

            run_bench(args.part, args.model, args.json)
    except Failed as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="verl-sglang-fast", description="Fast, bit-exact weight sync for verl.")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "train a tiny DeepSeek-V3 with GRPO, on a GPU if there is one and else on the CPU"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument(
        "--rollout", choices=[ROLLOUT_NAME, "sglang"], default=ROLLOUT_NAME, help="sglang runs stock verl, to compare"
    )
    demo.add_argument("--steps", type=_positive, default=8, help="training steps (default: %(default)s)")

    summary = "time each way of syncing a Megatron model with random weights into an SGLang server"
    bench = commands.add_parser("bench", help=summary, description=summary)
    bench.add_argument(
        "--model",
        type=Path,
        metavar="DIR",
        help="a folder with a config.json (default: Moonlight-16B's shapes on a GPU, a tiny Moonlight on the CPU)",
    )
    bench.add_argument(
        "--part",
        choices=["sync", "grpo", "kernel", "scale"],
        default="sync",
        help="sync (the default): as above; grpo: under main_ppo, beside stock; kernel: the copy kernel on "
        "DeepSeek-V3's moves; scale: plan three full-size models for their real rank counts, with no GPU",
    )
    bench.add_argument("--json", action="store_true", help="print the results as JSON")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
