#!/usr/bin/env bash
# Installs polarkit, trains and ensembles a small encoder and a TF-IDF model, scores posts, and estimates shares.
#
#   scripts/quickstart.sh [DATA]     DATA is a folder in POLAR's layout (default: the bundled sample)
#
# It writes to runs/quickstart in the checkout, and replaces what an earlier quickstart left there.

set -euo pipefail
case ${1:-} in -h | --help) sed -n '2,/^$/s/^# \{0,1\}//p' "$0" && exit ;; esac
if (($# > 1)) || [[ $# == 1 && ! -d $1 ]]; then
    echo "error: DATA must be one folder, with train/<lang>.csv inside. Got: $*" >&2
    exit 1
fi
# The row limits keep all of POLAR within five minutes on two CPU cores. The sample is far below them.
data=examples/sample
encoder_limits=(--max_train_samples 660 --max_length 96)
if (($#)); then
    data=$(cd "$1" && pwd)
    encoder_limits+=(--num_train_epochs 3)
fi
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/install.sh
export PATH=$PWD/.venv/bin:$PATH
out=runs/quickstart

step() {
    printf '\n== %s\n$ %s\n' "$1" "${*:2}"
    "${@:2}"
}

# Members must share their evaluation rows.
common=(--task polar --data "$data" --max_eval_samples 660 --overwrite_output_dir)

step "1/7 Fine-tune a small encoder" accelerate launch train.py "${common[@]}" --output_dir $out/minilm \
    --model sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2 "${encoder_limits[@]}"
step "2/7 Train the TF-IDF member" python train.py "${common[@]}" --output_dir $out/tfidf \
    --model tfidf --max_train_samples 20000
step "3/7 Ensemble them" python ensemble.py $out/minilm $out/tfidf --output_dir $out/ensemble --overwrite_output_dir
step "4/7 Score new posts" python predict.py --model $out/ensemble --input examples/export.csv \
    --keep_columns text,source,date --output $out/scored.csv

printf '\n== 5/7 Load the encoder with transformers alone\n'
python - $out/minilm <<'PYTHON'
import sys

from transformers import pipeline

classify = pipeline("text-classification", model=sys.argv[1])
posts = ["Lanternists are liars and thieves, all of them.", "Mañana hay mercado en la plaza, si no llueve."]
for post, labels in zip(posts, classify(posts, top_k=None, truncation=True)):
    print(post, *(f"{label['label']} {label['score']:.2f}" for label in labels[:3]), sep="\n    ")
PYTHON

study=("$out/scored.csv" --labels polarization --by source)
step "6/7 Draw posts for a person to label" python scripts/sample.py "${study[@]}" --rows 30 --output $out/to_label.xlsx
step "7/7 Estimate the share of polarized posts, from a sample that is labelled already" python scripts/shares.py \
    "${study[@]}" --labelled examples/export_labelled.csv --output $out/shares.csv

printf '\nDone. See %s and %s.\n' "$PWD/$out/shares.html" "$PWD/$out/ensemble/report.html"
if (($# == 0)); then
    echo "The sample is tiny, model-written and model-labelled: scores on it are no benchmark."
else
    echo "These models saw only part of the data, so their scores are no benchmark. See docs/results.md."
fi
