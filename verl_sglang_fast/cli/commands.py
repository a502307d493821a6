"""The `verl-sglang-fast` command."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from verl_sglang_fast import ROLLOUT_NAME, __version__
from verl_sglang_fast.cli.bench.grpo_contenders import CONTENDERS
from verl_sglang_fast.errors import ConfigError
from verl_sglang_fast.packages import find_package, import_as_a_job_would


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 on success, 1 on failure or if the job does not fit, 2 for bad input, 128 + N after signal N."""
    parser = _parser()
    words = list(sys.argv[1:] if argv is None else argv)
    script = None
    if "--" in words and words[0] in ("plan", "try"):
        dashes = words.index("--")
        script = words[dashes + 1 :]
        words = words[:dashes]
    args, rest = parser.parse_known_args(words)
    if args.command == "plan":  # argparse takes only one run of positional arguments
        args.overrides += [word for word in rest if not word.startswith("-")]
        rest = [word for word in rest if word.startswith("-")]
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if script and args.command == "plan" and re.match(r"[+~]|\w+[.@][\w.]+=|model_engine=", script[0]):
        # Overrides may follow -- too.
        args.overrides = args.overrides + script
        script = None
    if script and args.command == "plan" and (args.overrides or args.config_name or args.config_path):
        parser.error("give plan either Hydra's arguments or -- COMMAND. Further overrides go at the end of COMMAND.")
    if script == [] or (args.command == "try" and script is None):
        parser.error(f"give your launch command after --, as in: verl-sglang-fast {args.command} -- bash run.sh")
    args.script = script
    try:
        return _run(args)
    except ConfigError as error:
        print(f"verl-sglang-fast: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _run(args: argparse.Namespace) -> int:
    import_as_a_job_would()
    if args.command == "doctor":
        from verl_sglang_fast.cli.doctor.run import run_doctor

        return 0 if run_doctor(args.address, args.json, args.py_executable, args.seams) else 1

    # `plan` has the warnings in its answer.
    _check_stack(warn=args.command != "plan", needs_megatron=args.command != "try")
    from verl_sglang_fast.cli.supervisor import Failed

    try:
        if args.command == "plan":
            from verl_sglang_fast.cli.plan.question import Hardware
            from verl_sglang_fast.cli.plan.run import run_plan
            from verl_sglang_fast.glue.verl09.preflight.edits import CommandLine

            job = args.script or CommandLine(args.config_name, args.overrides)
            hardware = Hardware(args.gpu_memory_gb, args.host_memory_gb, args.nvlink_gpus)
            return 0 if run_plan(job, args.config_path, hardware, args.json) else 1
        if args.command == "try":
            from verl_sglang_fast.cli.trial.run import run_trial

            return 0 if run_trial(args.script, args.steps, args.json) else 1
        if args.command == "demo":
            from verl_sglang_fast.cli.demo.run import run_demo

            run_demo(args.rollout, args.steps, args.model)
        else:
            os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it warns as it is imported
            from verl_sglang_fast.cli.bench.run import run_bench

            run_bench(args.part, args.model, args.contenders, args.json)
    except Failed as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _check_stack(warn: bool, needs_megatron: bool) -> None:
    from verl_sglang_fast.glue.verl.stack import V09, check_stack

    warnings = check_stack(V09)
    absent = [name for name in ("megatron-core", "megatron-bridge") if not find_package(name)]
    if absent and needs_megatron:
        raise ConfigError(f"this needs {' and '.join(absent)}. scripts/setup.sh installs the whole stack.")
    for warning in warnings if warn else ():
        print(f"verl-sglang-fast: {warning}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="verl-sglang-fast", description="Fast, bit-exact weight sync for verl.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "train a tiny DeepSeek-V3 or your own model with GRPO, on a GPU if there is one and else on the CPU"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument(
        "--rollout", choices=[ROLLOUT_NAME, "sglang"], default=ROLLOUT_NAME, help="sglang runs stock verl, to compare"
    )
    demo.add_argument(
        "--model", metavar="ID_OR_FOLDER", help="a chat model from the Hugging Face hub or a folder, to train instead"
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
        choices=["sync", "stock", "fp8", "merged", "async", "lora", "grpo", "optimizer", "kernel", "fetch", "scale"],
        default="sync",
        help="sync (the default): as above; stock: stock verl alone; fp8: into an FP8 engine; "
        "merged: with LoRA merged into the weights; "
        "async: what a sync costs running requests, under verl and by deltas; "
        "lora: a new LoRA adapter, by SGLang's handles and by our transport; "
        "grpo: whole steps of main_ppo, under stock and the plugin; "
        "optimizer: the step of optimizer_cpu_offload, Megatron's and that of offload=auto; "
        "kernel: the copy kernel on DeepSeek-V3's moves; fetch: one offloaded rank of eight "
        "reading its host copy; scale: schedule the syncs of three full-size models for their real rank counts, "
        "with no GPU",
    )
    bench.add_argument(
        "--contenders",
        type=lambda text: text.split(","),
        metavar="A,B",
        help=f"for --part grpo, some of: {', '.join(CONTENDERS)} (default: all)",
    )
    bench.add_argument("--json", action="store_true", help="print the results as JSON")

    summary = "say whether a job fits its GPUs, and with which memory settings; it needs only the model's config.json"
    script = (
        "In place of the overrides, you may give -- and your own launch command, such as: plan -- bash run.sh. "
        "The script's lines before verl really run. It is ended where verl would start, and its later lines never run."
    )
    plan = commands.add_parser("plan", help=summary, description=summary, epilog=script)
    plan.add_argument(
        "--gpu-memory-gb", type=_card, default=80, metavar="N", help="the card's advertised size (default: %(default)s)"
    )
    plan.add_argument("--host-memory-gb", type=_positive, metavar="N", help="each node's memory (default: not judged)")
    plan.add_argument(
        "--nvlink-gpus", type=_positive, metavar="N", help="how many NVLink joins, such as 72 (default: a node's)"
    )
    plan.add_argument("--json", action="store_true", help="print the results as JSON")
    plan.add_argument("--config-name", "-cn", metavar="NAME", help="as for main_ppo")
    plan.add_argument("--config-path", "-cp", metavar="DIR", help="as for main_ppo")
    plan.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="the Hydra overrides that you give main_ppo")

    summary = "run a few steps of your own job under stock verl and under this plugin, and prove every sync"
    script = (
        "COMMAND is your launch command, such as: bash run.sh. Its lines before verl really run, twice, and its later "
        "lines never do. The job saves and reads no checkpoint, and logs only to the console."
    )
    usage = "%(prog)s [-h] [--steps N] [--json] -- COMMAND"
    trial = commands.add_parser("try", help=summary, description=summary, epilog=script, usage=usage)
    trial.add_argument("--steps", type=_positive, default=3, metavar="N", help="of each run (default: %(default)s)")
    trial.add_argument("--json", action="store_true", help="print the results as JSON")

    summary = "check the versions, the plugin, CUDA IPC and the GPUs' links, here or on every node of a Ray cluster"
    doctor = commands.add_parser("doctor", help=summary, description=summary)
    doctor.add_argument("--address", metavar="HOST:PORT", help="the Ray head's address, or auto")
    doctor.add_argument(
        "--py-executable", metavar="COMMAND", help='the Python of Ray\'s workers, as the job gives it: "uv run ..."'
    )
    doctor.add_argument("--seams", action="store_true", help="also list all that we use of verl, SGLang and Megatron")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    return parser


def _card(text: str) -> float:
    with suppress(ValueError):
        if 1 <= float(text) <= 4096:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a card's size in GB, such as 80, 96 or 141")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
