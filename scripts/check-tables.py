"""Compares `hotloop train`, given no flag but the data and its label, with scikit-learn's linear model and MLP.

    python scripts/check-tables.py HOTLOOP [TABLE...]

Needs scikit-learn and pandas. Each score is the mean accuracy or R2 over the same ten splits, with a fifth held out.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

SPLITS = 10
MARGIN = 0.03


def words_and_gaps(rows: int = 800) -> pd.DataFrame:
    """Made-up customers. Whether one leaves depends on words, on numbers, on a product of both, and on chance."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "plan": random.choice(["basic", "family", "premium"], rows),
            "region": random.choice(["north", "east", "south", "west"], rows),
            "income": random.lognormal(10.5, 0.4, rows).round(),
            "age": random.integers(18, 80, rows).astype(float),
        }
    )
    age_effect = (table.age - 50) / 12 * np.where(table.plan == "family", -1, 1)
    risk = table.plan.map({"basic": 2, "family": 0, "premium": -2}) + age_effect + 2 * (np.log(table.income) - 10.5)
    table = table.mask(random.random(table.shape) < 0.08)
    return table.assign(target=np.where(risk + random.normal(0, 0.7, rows) > 0, "left", "stayed"))


TABLES = {
    "wine": lambda: datasets.load_wine(as_frame=True).frame,
    "breast-cancer": lambda: datasets.load_breast_cancer(as_frame=True).frame,
    "iris": lambda: datasets.load_iris(as_frame=True).frame,
    "diabetes": lambda: datasets.load_diabetes(as_frame=True).frame,
    "words-and-gaps": words_and_gaps,
}


def scores(hotloop: str, table: pd.DataFrame, is_quantity: bool, seed: int) -> list[float]:
    """Hotloop's, the linear model's and the MLP's, on one split."""
    train, test = train_test_split(table, test_size=0.2, random_state=seed)
    with tempfile.TemporaryDirectory() as folder:
        train.to_csv(Path(folder, "train.csv"), index=False)
        test.to_csv(Path(folder, "test.csv"), index=False)
        command = [hotloop, "train", "--data", folder, "--label", "target", "--json"]
        result = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    found = [result["r2" if is_quantity else "accuracy"]]
    if is_quantity:
        mean, deviation = train.target.mean(), train.target.std()
        train, test = (part.assign(target=(part.target - mean) / deviation) for part in (train, test))
    linear, mlp = (LinearRegression, MLPRegressor) if is_quantity else (LogisticRegression, MLPClassifier)
    for model in (linear(), mlp(max_iter=1000, random_state=seed)):
        columns = make_column_transformer(
            (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number")),
            (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
        )
        fitted = make_pipeline(columns, model).fit(train.drop(columns="target"), train.target)
        found.append(fitted.score(test.drop(columns="target"), test.target))
    return found


def main() -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    behind = []
    for name in sys.argv[2:] or TABLES:
        table = TABLES[name]()
        own, linear, mlp = np.mean([scores(sys.argv[1], table, name == "diabetes", seed) for seed in range(SPLITS)], axis=0)
        print(f"{name}: Hotloop {own:.3f}, linear {linear:.3f}, MLP {mlp:.3f}", flush=True)
        if not own >= max(linear, mlp) - MARGIN:
            behind.append(name)
    sys.exit(f"more than {MARGIN} behind on {', '.join(behind)}" if behind else 0)


if __name__ == "__main__":
    main()
