#!/usr/bin/env bash
# DeepSeek-V3 on 32 nodes of 8 GPUs. Arguments are further Hydra overrides.
#   MODEL_PATH=/models/DeepSeek-V3 GPU_MEMORY_GB=141 recipes/deepseek_v3_grpo.sh
set -euo pipefail
recipes=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
# shellcheck source-path=SCRIPTDIR
source "$recipes/card.sh"

: "${NNODES:=32}" "${TP:=1}" "${PP:=16}" "${EP:=16}" "${ETP:=1}" "${FIRST_LAYERS=4}" "${LAST_LAYERS=1}"
: "${MICRO_BATCH:=1}"
[[ ${ROLLOUT_FP8:-} != 1 ]] || : "${ROLLOUT_TP:=16}" # at TP32, a shard of an expert is half a block
# MLA keeps the whole cache on every rank of an engine. Four groups of DP attention hold twice the sequences.
card_has_gb 90 || [[ -n ${ROLLOUT_TP:-} ]] || : "${ROLLOUT_DP:=4}"
card_has_gb 120 || : "${ROLLOUT_TP:=32}" # at TP16 the engine's weights take 80 GiB of each GPU in bf16
: "${ROLLOUT_TP:=16}"

SETTINGS=(
  trainer.experiment_name=deepseek_v3
  data.train_batch_size=512
  actor_rollout_ref.actor.ppo_mini_batch_size=128
  actor_rollout_ref.rollout.n=4
)
# verl 0.5 refuses the multi-token prediction layer. It also refuses FP8, so give it the model in bf16.
SETTINGS_05=(+actor_rollout_ref.model.override_config.model_config.num_nextn_predict_layers=0)

# shellcheck source-path=SCRIPTDIR
source "$recipes/common.sh"
