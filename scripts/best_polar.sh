#!/usr/bin/env bash
# polarkit's best system for POLAR: members in folds, their ensemble, its three submissions, and one distilled model.
#
# scripts/best_polar.sh [OPTION...] [-- FLAG...]
#   --data DIR          default: the official data, downloaded once
#   --output_dir DIR    default: runs/best, or runs/best-small
#   --backbones LIST    encoders to fine-tune; default: FacebookAI/xlm-roberta-large
#   --seeds N           members for each of those, which differ in their seed; default: 3, or 1 with --small
#   --decoders LIST     one member for each, trained with LoRA for two epochs; default: none
#   --probe MODEL       the frozen backbone of one more member, or none
#                       default: sentence-transformers/LaBSE, or the first backbone with --small
#   --student MODEL     default: the first backbone
#   --folds K           default: 5, or 2 with --small
#   --languages LIST    default: all, or eng,spa with --small
#   --unlabelled FILE   more texts for the student to learn from
#   --hub USER/NAME     push the student there, and the rest to USER/NAME-ensemble, -tfidf, -probe, -encoder-N and
#                       so on, all privately
#   --small             a trial for a CPU: MiniLM, 200 rows, one epoch
#   -- FLAG...          more flags for every train.py step
# Finished steps are skipped. PYTHON and LAUNCH choose the interpreter and the launcher.

# shellcheck source=scripts/steps.sh
source "$(dirname "$0")/steps.sh"
data='' output_dir='' backbones='' seeds='' decoders='' probe='' student='' folds='' languages='' unlabelled='' hub=''
read_options "data output_dir backbones seeds decoders probe student folds languages unlabelled hub" "$@"
output_dir=${output_dir:-runs/best${small:+-small}}
[[ $data ]] || data=$(official_polar)
if [[ $small ]]; then
    backbones=${backbones:-$small_backbone} seeds=${seeds:-1} folds=${folds:-2} languages=${languages:-eng,spa}
    probe=${probe:-${backbones%%,*}}
    shrink_training
fi
IFS=, read -ra encoders <<<"${backbones:-FacebookAI/xlm-roberta-large}"
IFS=, read -ra adapted <<<"$decoders"
[[ ${seeds:=3} =~ ^[1-9][0-9]?$ ]] || fail "--seeds takes a count from 1 to 99, such as 3."
[[ $seeds == 1 || " ${overrides[*]-}" != *" --seed"* ]] || fail "--seed would make the members alike. Add --seeds 1."
only=(${languages:+--languages "$languages"})

# shared NAME REPO FLAG...: trains, and with --hub pushes. The same flags on a finished run only push it.
shared() {
    local flags=(--task polar --data "$data" ${only[@]+"${only[@]}"} "${@:3}")
    train "$1" "${flags[@]}"
    [[ -z $hub ]] || "$PYTHON" "$root/train.py" "${flags[@]}" ${overrides[@]+"${overrides[@]}"} \
        --output_dir "$output_dir/$1" --push_to_hub --hub_model_id "$2"
}

members=() repos=() rows=()
# Every labelled row joins the folds, so the ensemble is fitted on out-of-fold probabilities for all of them.
member() {
    shared "$1" "$hub-$1" --folds "${folds:-5}" --train_on_dev "${@:3}"
    members+=("$output_dir/$1") repos+=("$hub-$1") rows+=(--row "$2" "$1")
}

member tfidf TF-IDF --model tfidf
[[ $probe == none ]] || member probe Probe --model probe ${probe:+--backbone "$probe"}
for index in "${!encoders[@]}"; do
    name=encoder-$index
    for ((turn = 0; turn < seeds; turn++)); do
        seed=$((42 + index + 100 * turn))
        # The first has the same name for any --seeds, so a finished one can be kept.
        ((turn == 0)) || name=encoder-$index-seed-$seed
        member "$name" "$(basename "${encoders[index]}"), seed $seed" --model "${encoders[index]}" \
            --num_train_epochs 6 --seed "$seed"
    done
done
for ((index = 0; index < ${#adapted[@]}; index++)); do
    member "decoder-$index" "$(basename "${adapted[index]}"), LoRA" --model "${adapted[index]}" \
        --lora --num_train_epochs 2
done
ensemble ensemble "${members[@]}"
predict submissions --model "$output_dir/ensemble" --input "$data" --submission ${only[@]+"${only[@]}"}
# An ensemble for others must name its members by their Hub ids.
[[ -z $hub ]] || "$PYTHON" "$root/ensemble.py" "${repos[@]}" --output_dir "$output_dir/hub-ensemble" \
    --push_to_hub --hub_model_id "$hub-ensemble"
shared student "$hub" --model "${student:-${encoders[0]}}" --teacher "$output_dir/ensemble" --num_train_epochs 6 \
    ${unlabelled:+--unlabelled "$unlabelled"}

table "Macro-F1, mean over languages" --splits test --published "Published, full test set" "${rows[@]}" \
    --row "Ensemble (published: the best system in each subtask)" ensemble .818 .619 .533 --row Student student
# Our handling of the Italian labels was informed by test labels, so the scores are also given without them.
# The published ones are then UTokyo's, SMASH's and SMASH's means over the other languages of the leaderboards.
[[ $languages ]] || ! compgen -G "$data/test/ita.*" >/dev/null || table "The same, without Italian" --splits test --without ita --published "Published" "${rows[@]}" \
    --row "Ensemble (published: the best system in each subtask)" ensemble .828 .627 .533 --row Student student
echo
[[ -z $small ]] || echo "This was a small trial, so its scores can't be compared with the published ones."
echo "The submissions are in $output_dir/submissions, the report is $output_dir/ensemble/report.html,"
echo "and $output_dir/student loads in pipeline()."
