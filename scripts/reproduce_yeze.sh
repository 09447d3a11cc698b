#!/usr/bin/env bash
# YEZE's system for POLAR (SemEval-2026 Task 9), through to its three submissions, and its comparisons.
#
# scripts/reproduce_yeze.sh [OPTION...] [-- FLAG...]
#   --data DIR          default: the official data, downloaded once
#   --output_dir DIR    default: runs/yeze, or runs/yeze-small
#   --xlmr MODEL        in place of FacebookAI/xlm-roberta-large
#   --mdeberta MODEL    in place of microsoft/mdeberta-v3-base
#   --languages LIST    default: all, or hin,zho with --small
#   --translated FILE   also compare training with these rows from scripts/translate.py
#   --small             a trial for a CPU: MiniLM for both backbones, 200 rows, one epoch
#   -- FLAG...          more flags for every train.py step
# Finished steps are skipped. PYTHON and LAUNCH choose the interpreter and the launcher.

# shellcheck source=scripts/steps.sh
source "$(dirname "$0")/steps.sh"
data='' output_dir='' xlmr='' mdeberta='' languages='' translated=''
read_options "data output_dir xlmr mdeberta languages translated" "$@"
output_dir=${output_dir:-runs/yeze${small:+-small}}
[[ $data ]] || data=$(official_polar)
if [[ $small ]]; then
    xlmr=${xlmr:-$small_backbone} mdeberta=${mdeberta:-$small_backbone} languages=${languages:-hin,zho}
    shrink_training
fi

recipe=(--data "$data" ${languages:+--languages "$languages"} --trust_all_labels --max_length 256 --patience 2
    --warmup_ratio 0.1 "${plain_fine_tuning[@]}")
first=("${recipe[@]}" --model "${xlmr:-FacebookAI/xlm-roberta-large}"
    --learning_rate 1e-5 --num_train_epochs 4 --per_device_train_batch_size 32)
second=("${recipe[@]}" --model "${mdeberta:-microsoft/mdeberta-v3-base}"
    --learning_rate 2e-5 --num_train_epochs 5 --per_device_train_batch_size 64)

for task in polardetect polartype polarmanifest; do
    train "xlmr-$task" --task $task "${first[@]}" --loss weighted --refit
    train "mdeberta-$task" --task $task "${second[@]}" --loss weighted --refit
    pair=("$output_dir/xlmr-$task" "$output_dir/mdeberta-$task" --method weighted --trust_all_labels)
    ensemble "ensemble-$task" "${pair[@]}" --weights 0.7,0.3 --thresholds global
    predict "submissions/$task.zip" --model "$output_dir/ensemble-$task" --input "$data" --submission \
        ${languages:+--languages "$languages"}
    ensemble "searched-$task" "${pair[@]}" --thresholds global
    ensemble "per-label-$task" "${pair[@]}" --weights 0.7,0.3 --thresholds per-label
done

train multi-task --task polar "${first[@]}" --loss weighted --parent_weight 1 --refit
# These are compared on dev, which a refit does not change.
train loss-bce --task polartype "${first[@]}" --loss bce
train loss-focal --task polartype "${first[@]}" --loss focal
losses=(--row BCE loss-bce .691 .772 .225 .376 .112 .435
    --row Focal loss-focal .689 .813 .299 .457 .272 .505
    --row "Weighted BCE" xlmr-polartype .722 .800 .437 .459 .251 .534)
if [[ $translated ]]; then
    train translated --task polartype "${first[@]}" --loss weighted --extra_train "$translated"
    losses+=(--row "Weighted BCE, with translations" translated)
fi

table "Macro-F1 on test, mean over languages" --splits test --published "Published, full test set" \
    --row XLM-R "xlmr-*" .788 .565 .485 \
    --row mDeBERTa "mdeberta-*" .778 .550 .456 \
    --row Multi-task multi-task .792 .554 .476 \
    --row "Ensemble, 0.7 and 0.3" "ensemble-*" .796 .575 .484 \
    --row "Ensemble, weights searched on dev" "searched-*" \
    --row "Ensemble, a threshold for each label" "per-label-*"
table "Losses: polartype Macro-F1 on dev" --splits validation --languages zho,hin,tel,amh,hau \
    --published "Published: zho / hin / tel / amh / hau / mean" "${losses[@]}"
echo
[[ -z $small ]] || echo "This was a small trial, so its scores can't be compared with the published ones."
echo "The submissions are in $output_dir/submissions."
