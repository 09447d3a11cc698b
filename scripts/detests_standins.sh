#!/usr/bin/env bash
# The DETESTS-Dis tasks on two public corpora that stand in for it, with polarkit's default recipe.
# ConvAbuse compares hard with soft training and text with context. POLAR's Spanish posts compare members and methods.
#
# scripts/detests_standins.sh [OPTION...] [-- FLAG...]
#   --convabuse DIR       ConvAbuse's three split files; without them its tables are left out
#   --polar DIR           default: the official data, downloaded once; none leaves its table out
#   --word_vectors FILE   Spanish word2vec vectors as text; without them the LSTM is left out
#   --backbones LIST      default: FacebookAI/xlm-roberta-base,FacebookAI/xlm-roberta-large
#                         The first also serves for ConvAbuse and for the LoRA adapter.
#   --seeds LIST          for ConvAbuse, whose tables give their mean; default: 1,2,3
#   --output_dir DIR      default: runs/standins, or runs/standins-small
#   --small               a trial for a CPU: MiniLM, 200 rows, one epoch, one seed
#   -- FLAG...            more flags for every train.py step
# Finished steps are skipped. PYTHON and LAUNCH choose the interpreter and the launcher.

# shellcheck source=scripts/steps.sh
source "$(dirname "$0")/steps.sh"
tables='' convabuse='' polar='' word_vectors='' backbones='' seeds='' output_dir=''
read_options "convabuse polar word_vectors backbones seeds output_dir" "$@"
output_dir=${output_dir:-runs/standins${small:+-small}}
[[ $polar ]] || polar=$(official_polar)
if [[ $small ]]; then
    backbones=${backbones:-$small_backbone} seeds=${seeds:-1}
    shrink_training
fi
IFS=, read -ra encoders <<<"${backbones:-FacebookAI/xlm-roberta-base,FacebookAI/xlm-roberta-large}"
seeds=${seeds:-1,2,3}

members=() spanish_rows=()
# member NAME LABEL FLAG...
member() {
    train "spanish/$1" --task stereotype --data "$polar" --languages spa "${@:3}"
    members+=("$output_dir/spanish/$1")
    spanish_rows+=(--row "$2" "spanish/$1")
}

if [[ $polar != none ]]; then
    member tfidf "TF-IDF, logistic regression" --model tfidf
    member svm "TF-IDF, SVM" --model svm
    member forest "TF-IDF, random forest" --model forest
    [[ -z $word_vectors ]] || member lstm LSTM --model lstm --word_vectors "$word_vectors"
    for index in "${!encoders[@]}"; do
        member "encoder-$index" "$(basename "${encoders[index]}")" --model "${encoders[index]}"
    done
    member adapter "$(basename "${encoders[0]}"), LoRA" --model "${encoders[0]}" --lora
    for method in hard soft weighted stack stack-forest auto; do
        ensemble "spanish/$method" "${members[@]}" --method $method
        spanish_rows+=(--row "Ensemble, \`$method\`" "spanish/$method")
    done
fi

if [[ $convabuse ]]; then
    converted=$output_dir/convabuse-data
    [[ -e $converted/test.csv ]] || "$PYTHON" "$root/scripts/convert_convabuse.py" "$convabuse" "$converted"
    for task in stereotype implicitness; do
        rows=()
        for variant in hard-raw soft-raw soft-context; do
            targets=${variant%-*} text=${variant#*-} name=convabuse/$task-$variant
            for seed in ${seeds//,/ }; do
                # The default loss depends on the targets, so it is fixed here, to leave them the only difference.
                train "$name-seed$seed" --task $task --data "$converted" --model "${encoders[0]}" --seed "$seed" \
                    --loss bce --targets "$targets" --text_preparation "$text"
                ensemble "$name-calibrated$seed" "$output_dir/$name-seed$seed"
            done
            rows+=(--row "$targets labels, $text" "$name-seed*" --row "the same, calibrated" "$name-calibrated*")
        done
        tables+=$(table "ConvAbuse as \`$task\`" --splits test "${rows[@]}")$'\n'
    done
fi

printf %s "$tables"
[[ $polar == none ]] || table "POLAR Spanish, \`stereotype\`" "${spanish_rows[@]}"
