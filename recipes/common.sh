# shellcheck shell=bash
# GRPO on GSM8K with Megatron and sglang_fast. A recipe sets its sizes and its SETTINGS, and then sources this file.
# SETTINGS_05 and SETTINGS_09 are for one verl only, and SETTINGS_FP8 for ROLLOUT_FP8=1.
# docs/recipes.md lists the variables.

fail() {
  echo "${0##*/}: $*" >&2
  exit 2
}

# Hydra would parse the commas, spaces and quotes in a bare path. Ray's workers start in other directories.
hydra_path() {
  local path=$1
  [[ $path != *\$\{* ]] || fail "Hydra would expand the \${ in $path. Rename it, or give a link to it."
  [[ $path == /* || ! -e $path ]] || path=$PWD/$path
  printf "'"
  printf %s "$path" | sed -zE "s/(\\\\*)'/\1\1\\\\'/g; s/\\\\+\$/&&/" # not in $(...), which would drop a final newline
  printf "'"
}

data_files() {
  local files=${!1}
  if [[ $files == \[*\] ]]; then
    echo "$files" # already a Hydra list
  elif [[ -n $dry_run || -e $files || $files == *://* ]]; then
    hydra_path "$files"
  else
    fail "there is no $files. Make it with $recipes/prepare_gsm8k.py, or set $1."
  fi
}

recipes=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [[ ${1:-} == -h || ${1:-} == --help ]]; then
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
  cat <<EOF

Variables:
  MODEL_PATH              the model's folder, as it was published
  TRAIN_FILES, VAL_FILES  a path or a Hydra list each (default: in ~/data/gsm8k, from prepare_gsm8k.py)
  CHECKPOINT_DIR          save and resume there (default: save nothing)
  DIST_CKPT_PATH          load the weights from this Megatron distributed checkpoint
  DRY_RUN=1               print the command and its plan, for cards of GPU_MEMORY_GB (default: 80)
  ROLLOUT_FP8=1           generate in FP8
  PYTHON                  the Python that has verl
Sizes, as they are now:
  NNODES=$NNODES GPUS_PER_NODE=${GPUS_PER_NODE:-8} TP=$TP PP=$PP EP=$EP ETP=$ETP ROLLOUT_TP=${ROLLOUT_TP:?}
  ROLLOUT_DP=${ROLLOUT_DP:-1} FIRST_LAYERS=${FIRST_LAYERS:-} LAST_LAYERS=${LAST_LAYERS:-} MICRO_BATCH=${MICRO_BATCH:-2}
EOF
  exit
fi
dry_run=${DRY_RUN:-0}
case ${dry_run,,} in
  0 | false | no | off) dry_run= ;;
  1 | true | yes | on) ;;
  *) fail "DRY_RUN is $DRY_RUN. Set it to 0 or 1." ;;
esac
[[ ${GPU_MEMORY_GB:-80} =~ ^[0-9]+(\.[0-9]+)?$ ]] || fail "GPU_MEMORY_GB is $GPU_MEMORY_GB. Give a number alone, such as 80."
for name in MODEL_PATH TRAIN_FILES VAL_FILES CHECKPOINT_DIR DIST_CKPT_PATH; do
  value=${!name:-}
  [[ $value != \~ && $value != \~/* ]] || printf -v "$name" %s "$HOME${value:1}" # quotes kept the shell from doing this
done
: "${TRAIN_FILES:=$HOME/data/gsm8k/train.parquet}" "${VAL_FILES:=$HOME/data/gsm8k/test.parquet}"
: "${GPUS_PER_NODE:=8}" "${MICRO_BATCH:=2}" "${ROLLOUT_FP8:=0}"
[[ $ROLLOUT_FP8 == [01] ]] || fail "ROLLOUT_FP8 is $ROLLOUT_FP8. Set it to 0 or 1."
[[ -n ${MODEL_PATH:-} ]] || fail "set MODEL_PATH to the model's folder, as it was published."
[[ -e $MODEL_PATH || $MODEL_PATH != [/.]* ]] || fail "there is no $MODEL_PATH. Set MODEL_PATH to the model's folder."

# verl may be a checkout. This package must be installed, for its entry point.
installed='import importlib.metadata as m, verl_sglang_fast.versions as v
m.version("verl-sglang-fast"); print(v.find_package("verl").version)'
verl_05='import sys, verl_sglang_fast.packages as p; sys.exit(not p.verl_has_sharding_managers())'
if [[ -z ${PYTHON:-} ]]; then
  PYTHON=python3
  "$PYTHON" -c "$installed" &>/dev/null || [[ ! -x $recipes/../.venv/bin/python ]] || PYTHON=$recipes/../.venv/bin/python
fi
verl=$("$PYTHON" -c "$installed" 2>/dev/null) || fail "$PYTHON lacks verl or verl-sglang-fast. Install them, or set PYTHON."
refusal=$("$PYTHON" -c 'import sys, verl_sglang_fast.versions as v; print(v.verl_refusal(sys.argv[1]) or "")' "$verl")
[[ -z $refusal ]] || fail "$refusal"
is_verl_05=$("$PYTHON" -c "$verl_05" && echo yes) || true

model=$(hydra_path "$MODEL_PATH")
train_files=$(data_files TRAIN_FILES)
val_files=$(data_files VAL_FILES)
megatron=actor_rollout_ref.actor.megatron

DATA=(
  algorithm.adv_estimator=grpo
  "data.train_files=$train_files"
  "data.val_files=$val_files"
  data.max_prompt_length=1024
  data.max_response_length=512
  data.filter_overlong_prompts=True
)
ACTOR=(
  "actor_rollout_ref.model.path=$model"
  actor_rollout_ref.actor.optim.lr=1e-6
  "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=$MICRO_BATCH"
  "$megatron.tensor_model_parallel_size=$TP"
  "$megatron.pipeline_model_parallel_size=$PP"
  "$megatron.expert_model_parallel_size=$EP"
  "$megatron.expert_tensor_parallel_size=$ETP"
  "$megatron.param_offload=True"
  "$megatron.optimizer_offload=True"
  "$megatron.override_transformer_config.recompute_granularity=full"
  "$megatron.override_transformer_config.recompute_method=uniform"
  "$megatron.override_transformer_config.recompute_num_layers=1"
  "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=$MICRO_BATCH"
)
ROLLOUT=(
  actor_rollout_ref.rollout.name=sglang_fast
  actor_rollout_ref.rollout.gpu_memory_utilization=auto
  "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=$MICRO_BATCH"
)
TRAINER=(
  "trainer.nnodes=$NNODES"
  "trainer.n_gpus_per_node=$GPUS_PER_NODE"
  "trainer.logger=[console]"
  trainer.project_name=grpo_gsm8k
  trainer.total_epochs=15
  trainer.test_freq=10
)

if [[ -n $is_verl_05 ]]; then
  ref=actor_rollout_ref.ref.megatron # here it does not follow the actor
  trainer=--config-name=ppo_megatron_trainer
  SETTINGS+=(
    actor_rollout_ref.model.external_lib=verl_sglang_fast
    "data.trust_remote_code=\${actor_rollout_ref.model.trust_remote_code}"
    "$ref.tensor_model_parallel_size=$TP"
    "$ref.pipeline_model_parallel_size=$PP"
    "$ref.expert_model_parallel_size=$EP"
    "$ref.expert_tensor_parallel_size=$ETP"
    "$ref.param_offload=True"
    "${SETTINGS_05[@]}"
  )
  [[ -n ${DIST_CKPT_PATH:-} ]] || SETTINGS+=("$megatron.use_mbridge=True") # verl 0.5 cannot read these models' files itself
else
  trainer=model_engine=megatron
  SETTINGS+=(++actor_rollout_ref.rollout.custom.sglang_fast.offload=auto "${SETTINGS_09[@]}")
fi
groups=${ROLLOUT_DP:-1}
[[ -z $is_verl_05 ]] || groups=1 # it has no DP attention
[[ $groups =~ ^[1-9][0-9]*$ && ${ROLLOUT_TP:?} =~ ^[1-9][0-9]*$ && $((ROLLOUT_TP % groups)) == 0 ]] ||
  fail "ROLLOUT_TP is $ROLLOUT_TP and ROLLOUT_DP is $groups. Give whole numbers, of which the second divides the first."
ROLLOUT+=("actor_rollout_ref.rollout.tensor_model_parallel_size=$((ROLLOUT_TP / groups))")
if ((groups > 1)); then
  ROLLOUT+=(
    "actor_rollout_ref.rollout.data_parallel_size=$groups"
    ++actor_rollout_ref.rollout.engine_kwargs.sglang.enable_dp_attention=True
  )
fi
if [[ $ROLLOUT_FP8 == 1 ]]; then
  [[ -z $is_verl_05 ]] || fail "verl $verl has no FP8 rollouts. Unset ROLLOUT_FP8."
  # The engine then samples from another policy than the trainer's. verl advises this correction for that.
  ROLLOUT+=(
    actor_rollout_ref.rollout.quantization=fp8
    actor_rollout_ref.rollout.calculate_log_probs=True
    algorithm.rollout_correction.rollout_is=token
    algorithm.rollout_correction.rollout_is_threshold=2.0
    "${SETTINGS_FP8[@]}"
  )
fi
if [[ $PP != 1 ]]; then
  stage=+$megatron.override_transformer_config.num_layers_in
  [[ -z ${FIRST_LAYERS:-} ]] || ACTOR+=("${stage}_first_pipeline_stage=$FIRST_LAYERS")
  [[ -z ${LAST_LAYERS:-} ]] || ACTOR+=("${stage}_last_pipeline_stage=$LAST_LAYERS")
fi
if [[ -n ${DIST_CKPT_PATH:-} ]]; then
  shards=$(hydra_path "$DIST_CKPT_PATH")
  for role in actor_rollout_ref.{actor,ref}.megatron; do
    ACTOR+=("$role.use_dist_checkpointing=True" "$role.dist_checkpointing_path=$shards")
  done
fi
if [[ -n ${CHECKPOINT_DIR:-} ]]; then
  [[ $CHECKPOINT_DIR != *://* ]] ||
    fail "verl saves to a folder, and CHECKPOINT_DIR is $CHECKPOINT_DIR. Give a folder, and add trainer.default_hdfs_dir for a copy."
  [[ $CHECKPOINT_DIR == /* ]] || CHECKPOINT_DIR=$PWD/$CHECKPOINT_DIR
  checkpoints=$(hydra_path "$CHECKPOINT_DIR")
  TRAINER+=("trainer.default_local_dir=$checkpoints" trainer.save_freq=20)
fi

overrides=("$trainer" "${DATA[@]}" "${ACTOR[@]}" "${ROLLOUT[@]}" "${TRAINER[@]}" "${SETTINGS[@]}" "$@")
if [[ -n $dry_run ]]; then
  printf '%q -m verl.trainer.main_ppo' "$PYTHON"
  printf ' \\\n  %q' "${overrides[@]}"
  printf '\n\n'
  if [[ -n $is_verl_05 ]]; then
    "$PYTHON" -m verl.trainer.main_ppo --cfg job "${overrides[@]}" >/dev/null || fail "verl $verl refuses this command."
    echo "verl $verl knows these settings. Memory is not checked: plan needs verl 0.9. The job checks it as it starts."
    exit
  fi
  exec "$PYTHON" -m verl_sglang_fast plan --gpu-memory-gb "${GPU_MEMORY_GB:-80}" "${overrides[@]}"
fi
[[ -n ${CHECKPOINT_DIR:-} ]] || echo "${0##*/}: to save checkpoints, set CHECKPOINT_DIR." >&2
exec "$PYTHON" -m verl.trainer.main_ppo "${overrides[@]}"
