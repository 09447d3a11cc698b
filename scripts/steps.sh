# shellcheck shell=bash disable=SC2034,SC2154
# What the recipe scripts share. A recipe sources this file, sets its options' defaults, and calls read_options.
#
#   PYTHON   the interpreter (default: the checkout's .venv, else python3)
#   LAUNCH   the words that start train.py (default: accelerate launch),
#            such as "accelerate launch --config_file FILE"

set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [[ -z ${PYTHON:-} ]]; then
    PYTHON=$root/.venv/bin/python
    [[ -x $PYTHON ]] || PYTHON=python3
fi
# Without --quiet the launcher buries train.py's one message under a traceback of its own.
launch=("$PYTHON" -m accelerate.commands.launch --quiet)
[[ -z ${LAUNCH:-} ]] || eval "launch=($LAUNCH)"

small_backbone=sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
# Turns off what polarkit's recipe adds to the fine-tuning in both papers.
plain_fine_tuning=(--layer_decay 1 --head_lr_multiplier 1 --weight_decay 0 --mlm_weight 0)

fail() {
    echo "error: $*" >&2
    exit 1
}

# read_options "NAME..." "$@"
# Sets $NAME from --NAME VALUE, and $small from --small. Words after -- go to every train step, after its own flags.
# --help prints the comment at the top of the recipe.
read_options() {
    local names=$1
    shift
    small=
    overrides=()
    while (($#)); do
        case $1 in
            -h | --help) sed -n '2,/^$/s/^# \{0,1\}//p' "$0" && exit ;;
            --small) small=small ;;
            --) overrides=("${@:2}") && break ;;
            --*=*) set -- "" "${1%%=*}" "${1#*=}" "${@:2}" ;;
            *)
                [[ $1 == --?* && " $names " == *" ${1#--} "* ]] || fail "unknown option $1. See $0 --help."
                (($# > 1)) || fail "$1 needs a value. See $0 --help."
                printf -v "${1#--}" %s "$2"
                shift
                ;;
        esac
        shift
    done
}

# Makes every train step short, unless the user's own flags say otherwise.
shrink_training() {
    overrides=(--max_train_samples 200 --max_eval_samples 100 --num_train_epochs 1 --max_length 64
        ${overrides[@]+"${overrides[@]}"})
}

# pending NAME RESULT WORD...
# Succeeds if the step that makes the file RESULT from these words must run: RESULT is missing, or older than a run or
# ensemble among the words. A result of other words, such as a --small trial, is neither reused nor replaced.
pending() {
    local name=$1 result=$2 note=$output_dir/.steps/$1 word words='' stale=''
    shift 2
    for word; do
        words+="${word#"$output_dir"/} "
        [[ $word/run.json -nt $result || $word/ensemble.json -nt $result ]] && stale=yes
    done
    if [[ -e $result ]]; then
        [[ -f $note && $(<"$note") == "$words" ]] ||
            fail "$output_dir/$name was made with other settings. Choose another --output_dir, or delete it."
        [[ $stale ]] || { echo "== $name is finished" && return 1; }
    fi
    echo "== $name"
    { mkdir -p "$(dirname "$note")" && printf %s "$words" >"$note"; } || exit
}

# train NAME FLAG...: makes the run $output_dir/NAME.
train() {
    local name=$1
    set -- "${@:2}" ${overrides[@]+"${overrides[@]}"}
    if pending "$name" "$output_dir/$name/run.json" "$@"; then
        "${launch[@]}" "$root/train.py" "$@" --output_dir "$output_dir/$name" --overwrite_output_dir
    fi
}

# ensemble NAME MEMBER... FLAG...: makes the ensemble $output_dir/NAME.
ensemble() {
    if pending "$1" "$output_dir/$1/ensemble.json" "${@:2}"; then
        "$PYTHON" "$root/ensemble.py" "${@:2}" --output_dir "$output_dir/$1" --overwrite_output_dir
    fi
}

# predict NAME FLAG...: makes the file $output_dir/NAME.
predict() {
    if pending "$1" "$output_dir/$1" "${@:2}"; then
        "$PYTHON" "$root/predict.py" "${@:2}" --output "$output_dir/$1"
    fi
}

# table TITLE FLAG...: prints a Markdown table of the runs and ensembles under $output_dir.
table() {
    printf '\n### %s\n\n' "$1"
    "$PYTHON" "$root/scripts/results_table.py" "$output_dir" "${@:2}"
}

# Prints the folder of the official POLAR data, which is downloaded once.
official_polar() {
    PYTHONPATH=$root "$PYTHON" -c 'from polarkit.commands import command
from polarkit.tasks import TASKS
command(lambda: print(TASKS["polar"].rules.download()))()'
}
