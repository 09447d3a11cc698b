#!/usr/bin/env bash
# The TaiDepZai999 system for DETESTS-Dis (IberLEF 2024): its members, both votes, both stackers and its submissions.
#
# scripts/reproduce_detests.sh --data DIR [OPTION...] [-- FLAG...]
#   --data DIR            the organisers' train.csv and test.csv; with --small, the bundled sample by default
#   --output_dir DIR      default: runs/detests, or runs/detests-small
#   --word_vectors FILE   Spanish word2vec vectors as text; without them the LSTM is left out
#   --backbone MODEL      in place of all six encoders
#   --beto, --roberta, --xlmr, --mdeberta, --dehatebert, --twitter MODEL    in place of one
#   --small               a trial for a CPU: MiniLM, 200 rows, one epoch, and one run of each kind
#   -- FLAG...            more flags for every train.py step
# Finished steps are skipped. PYTHON and LAUNCH choose the interpreter and the launcher.

# shellcheck source=scripts/steps.sh
source "$(dirname "$0")/steps.sh"
data='' output_dir='' word_vectors='' backbone='' beto='' roberta='' xlmr='' mdeberta='' dehatebert='' twitter=''
read_options "data output_dir word_vectors backbone beto roberta xlmr mdeberta dehatebert twitter" "$@"
output_dir=${output_dir:-runs/detests${small:+-small}}
if [[ $small ]]; then
    backbone=${backbone:-$small_backbone}
    [[ $data ]] || data=$root/examples/detests-sample word_vectors=${word_vectors:-$data/word_vectors.txt}
    shrink_training
fi
[[ $data ]] || fail "pass --data with the folder of the corpus, which its organisers give out, or try --small."
beto=${beto:-${backbone:-dccuchile/bert-base-spanish-wwm-cased}}
roberta=${roberta:-${backbone:-FacebookAI/roberta-base}}
xlmr=${xlmr:-${backbone:-FacebookAI/xlm-roberta-base}}
mdeberta=${mdeberta:-${backbone:-microsoft/mdeberta-v3-base}}
dehatebert=${dehatebert:-${backbone:-Hate-speech-CNERG/dehatebert-mono-spanish}}
twitter=${twitter:-${backbone:-cardiffnlp/twitter-xlm-roberta-base-hate-spanish}}

rows=()
# member NAME PREPARATION PUBLISHED FLAG...
member() {
    local name=$1-$2 in_small_trial=" svm-raw forest-clean lstm-raw beto-clean xlmr-raw xlmr-context adapter-raw "
    [[ -z $small || $in_small_trial == *" $name "* ]] || return 0
    train "$name" --task stereotype --data "$data" --targets hard --seed 221 --text_preparation "$2" "${@:4}"
    rows+=(--row "$1, $2 text" "$name" "$3")
}

# A patience as long as the training turns early stopping off.
encoder=(--loss bce --num_train_epochs 10 --patience 10 --max_length 512 --warmup_ratio 0 "${plain_fine_tuning[@]}")
general=("${encoder[@]}" --learning_rate 5e-5 --per_device_train_batch_size 16)
hate=("${encoder[@]}" --learning_rate 3e-5 --per_device_train_batch_size 32)

member svm raw ".740 (not on test)" --model svm
member svm clean ".755 (not on test)" --model svm
member svm context "" --model svm
member forest raw ".775 (not on test)" --model forest
member forest clean ".785 (not on test)" --model forest
member forest context "" --model forest
if [[ $word_vectors ]]; then
    member lstm raw ".780 (not on test)" --model lstm --word_vectors "$word_vectors" \
        --loss bce --num_train_epochs 50 --patience 50
else
    echo "== Leaving out the LSTM, which needs --word_vectors"
fi
for text in raw clean context; do
    member beto $text "" --model "$beto" "${general[@]}"
    member roberta $text "" --model "$roberta" "${general[@]}"
    member xlmr $text "" --model "$xlmr" "${general[@]}"
    member mdeberta $text "" --model "$mdeberta" "${general[@]}"
    member dehatebert $text "" --model "$dehatebert" "${hate[@]}"
    member twitter $text "" --model "$twitter" "${hate[@]}"
done
member adapter raw ".624 (test)" --model "$twitter" --lora "${hate[@]}"

for method in hard soft stack stack-forest; do
    ensemble $method "$output_dir"/{beto-clean,xlmr-raw,adapter-raw} --method $method --thresholds global
done
for system in soft adapter-raw stack; do
    predict "submissions/$system.zip" --model "$output_dir/$system" --input "$data" --submission
done

ensembles=(--row "Hard voting" hard --row "Soft voting" soft ".630 (test)"
    --row "Stacking, logistic regression" stack ".608 (test)" --row "Stacking, random forest" stack-forest)
table "Stereotype identification" --published "Published F1" "${rows[@]}" "${ensembles[@]}"
table "Confusion matrices" --confusion --row Adapter adapter-raw "${ensembles[@]}"
echo
[[ -z $small ]] || echo "This was a small trial, so its scores can't be compared with the published ones."
echo "The submissions are in $output_dir/submissions."
