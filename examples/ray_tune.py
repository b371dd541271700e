"""Tries several learning rates with Ray Tune, on a standing pool of two enclaves.

It needs `ray[tune]`. The images are the UCI optical digits data, which scikit-learn ships.
"""

import json
import tempfile
from pathlib import Path

from ray import tune
from ray.util.queue import Queue
from sklearn.datasets import load_digits

import glovebox as gb

RATES = [0.0001, 0.001, 0.01, 0.1]
MEMBERS, EPOCHS = 2, 3
# One loss for each epoch of each trial, and one more for each member's part. Each takes 4 bytes.
BUDGET = 4 * (len(RATES) * EPOCHS + MEMBERS)


def classifier(rate: float, box: gb.Enclave) -> "gb.keras.SecretModel":
    import keras  # Here, so that only the processes that build a model load it.

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Rescaling(1 / 16),
            keras.layers.Dense(32, activation="relu"),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    return gb.keras.SecretModel(model, box)


def trial(config: dict, members: Queue, folder: Path) -> None:
    # The members take turns, so that their parts of the budget are spent evenly.
    member = members.get()
    members.put(member)
    trust = {"trust_key": member["key"], "token": member["token"]}
    with gb.Enclave.connect(member["address"], **trust) as box:
        table = box.load(folder / "digits.sealed", grant=folder / "digits.grant")
        train, validation = table.split(0.8, seed=0)
        net = classifier(config["rate"], box)
        for _ in range(EPOCHS):
            net.fit(train["pixels"], train["digit"], verbose=0)
            loss = net.evaluate(validation["pixels"], validation["digit"], verbose=0)
            net.save(folder / f"{tune.get_context().get_trial_id()}.sealed")
            tune.report({"loss": loss})


def main() -> tuple[list[float], float, int]:
    """Each trial's last loss, the loss of the best model on the pool, and the bytes left."""
    # The members reserve no processors, which leaves Ray's for the trials.
    with tempfile.TemporaryDirectory() as name, gb.ray.Pool(MEMBERS, num_cpus=0) as pool:
        folder = Path(name)
        key, roster = folder / "owner.key", folder / "pool.json"
        sealed, grant = folder / "digits.sealed", folder / "digits.grant"
        fingerprint = pool.write_roster(roster)

        # The owner, who here trusts the pool's machine.
        digits = load_digits()
        gb.owner.keygen(key)
        gb.owner.seal({"pixels": digits.data, "digit": digits.target}, key, sealed)
        gb.owner.grant(
            sealed, key, grant, roster=roster, trust_key=fingerprint, reveal_bytes=BUDGET
        )

        # The analyst.
        members = Queue()
        for member in json.loads(roster.read_text())["members"]:
            members.put(member)
        results = tune.Tuner(
            tune.with_parameters(trial, members=members, folder=folder),
            param_space={"rate": tune.grid_search(RATES)},
            tune_config=tune.TuneConfig(
                metric="loss", mode="min", max_concurrent_trials=MEMBERS, reuse_actors=True
            ),
            run_config=tune.RunConfig(storage_path=str(folder / "tune"), verbose=0),
        ).fit()

        best, table = results.get_best_result(), pool.load(sealed, grant=grant)
        net = classifier(best.config["rate"], pool)
        net.restore(folder / f"{best.metrics['trial_id']}.sealed")
        _, validation = table.split(0.8, seed=0)
        loss = net.evaluate(validation["pixels"], validation["digit"], verbose=0)
        losses, left = [result.metrics["loss"] for result in results], table.budget.reveal_bytes
    print(f"Best rate: {best.config['rate']}, with a loss of {loss:.3f}. Bytes left: {left}.")
    return losses, loss, left


if __name__ == "__main__":
    main()
