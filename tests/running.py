"""Running the scripts, in this process or in their own, and reading what they wrote."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

import predict
import train

ROOT = Path(__file__).parent.parent


def flags(**options):
    words = []
    for name, value in options.items():
        words += [] if value is None else [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words


def trained(output_dir, **options):
    train.main(flags(output_dir=output_dir, **options))
    return Path(output_dir)


def predicted(model, source, **options):
    output = Path(model).with_name(f"{Path(model).name}-scored.parquet")
    predict.main(flags(model=model, input=source, output=output, **options))
    return pd.read_parquet(output)


def python(*words, check=True, **env):
    env = {**os.environ, "OMP_NUM_THREADS": "1", **env}
    done = subprocess.run([sys.executable, *map(str, words)], cwd=ROOT, env=env, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr[-3000:]
    return done


def stored(run, split="test"):
    return pd.read_parquet(run / "probabilities" / f"{split}.parquet")


def probabilities(table):
    return table.filter(like="prob_").to_numpy()


def scores(table):
    return table.filter(like="score_").to_numpy()


def texts_of(folder):
    return pd.concat(map(pd.read_csv, sorted(folder.glob("*.csv")))).text.tolist()


def read(run, name):
    return json.loads((run / f"{name}.json").read_text())


def losses(run):
    return np.array([entry["loss"] for entry in read(run, "history")["model"]["log"]])


def weight_gap(one, other):
    """Leaves out the keys' bias: its true gradient is 0, so Adam moves it by rounding noise alone."""
    first, second = (load_file(run / "model.safetensors") for run in (one, other))
    assert first.keys() == second.keys()
    return max(np.abs(first[name] - second[name]).max() for name in first if "key.bias" not in name)
