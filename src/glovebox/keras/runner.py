"""Runs a model's passes over data: the checks before them, their steps and their logs."""

import functools
import itertools
from typing import Any

import keras

from glovebox.client.runtime import Runtime
from glovebox.core import tree
from glovebox.errors import PolicyError
from glovebox.keras.callbacks import BatchHooks, Callbacks, CallbackVisibility, ModelView
from glovebox.keras.checkpoint import restore
from glovebox.keras.inputs import naming_missing_columns
from glovebox.keras.learning_rates import LearningRates
from glovebox.keras.state import push, state_for, weights_of
from glovebox.keras.steps import Steps
from glovebox.tensorflow.derived import require_adapted
from glovebox.training.batches import Batches
from glovebox.training.checkpoint import Checkpoint
from glovebox.training.epochs import reserve_memory, run_epoch
from glovebox.training.parallel.loops import SplitLoops
from glovebox.training.parallel.windows import SplitWindowSteps
from glovebox.training.sharded_epochs import run_scoring_epoch
from glovebox.training.steps import Step

_PASS_NAMES = {"test": "an evaluation", "predict": "a prediction"}


class Runner:
    """A kind of pass is "train", "test" or "predict"."""

    def __init__(self, model: Any, runtime: Runtime) -> None:
        self.model, self.runtime = model, runtime
        self.state = state_for(runtime.session, model)
        self.steps = Steps(model, self.state)
        self.rates = LearningRates(runtime, model, self.state)
        # A checkpoint that waits for a model that is not built yet.
        self.restored: Checkpoint | None = None

    def prepare(self, passes: dict[str, Batches]) -> list[Step]:
        """Each pass's step for a full batch. Refuses what cannot be traced."""
        with naming_missing_columns(self.model, [batches.data for batches in passes.values()]):
            self.steps.prepare(*[(kind, b.data, b.sizes) for kind, b in passes.items()])
        return [self.steps.batch_step(kind, b.data, b.sizes[0]) for kind, b in passes.items()]

    def start(
        self,
        passes: dict[str, Batches],
        steps: list[Step],
        reveals: dict[str, int] | None = None,
        private: bool = False,
        kept_bytes: int = 0,
    ) -> CallbackVisibility:
        """Reserve memory, and check the grants. Each kind's logs are decrypted `reveals` times."""
        reserve_memory(list(zip(passes.values(), steps, strict=True)), private, kept_bytes)
        self.push()
        if self.restored is not None:
            self.take_restored()
        trained_on = self.state.trained_on.copy()
        for (kind, batches), step in zip(passes.items(), steps, strict=True):
            numbered = list(itertools.compress(batches.data.secrets, step.numbered))
            trained_on.check(numbered)
            if kind == "train":
                trained_on.add(numbered)
        rates = self.rates.hidden() if "train" in passes else []
        handles = [handle for batches in passes.values() for handle in batches.data.feed.handles]
        require_adapted(self.model)
        handles += self.state.handles([*weights_of(self.model), *rates])
        hidden = [handle for handle in handles if not handle.free]
        reveals = {kind: times for kind, times in (reveals or {}).items() if times}
        if hidden and reveals:
            cost = sum(times * self.logs_step(kind).output_bytes for kind, times in reveals.items())
            left = self.runtime.session.budget(hidden)
            if left.bytes is not None and cost > left.bytes:
                raise _metrics_refused(cost, left.bytes, left.kind, fitting="train" in passes)
        self.state.trained_on = trained_on
        return CallbackVisibility(
            totals=not hidden or bool(reveals),
            weights=not hidden or private,
            everything=not hidden,
            rates=not rates,
            private=private,
        )

    def callbacks(
        self, given: list[Any], visibility: CallbackVisibility, verbose: Any, **params: Any
    ) -> Callbacks:
        view = ModelView(self.model, self.state)
        hooks = Callbacks(given, view, self.state, self.push, visibility, verbose, **params)
        for callback in given:
            if isinstance(callback, keras.callbacks.EarlyStopping) and not visibility.weights:
                callback.set_model(view.keeping_secrets(self.runtime))
        return hooks

    def push(self) -> None:
        """Send to the enclave what was assigned on the host."""
        self.rates.push()
        push(self.state, self.model)

    def take_restored(self) -> None:
        saved, self.restored = self.restored, None
        assert saved is not None
        restore(self.model, self.state, saved)
        self.rates.mark()

    def run(self, kind: str, batches: Batches, hooks: BatchHooks) -> None:
        """One pass of the kind "test" or "predict"."""
        step_for = functools.partial(self.steps.batch_step, kind, batches.data)
        run_scoring_epoch(batches, step_for, hooks, _PASS_NAMES[kind])

    def train(self, batches: Batches, hooks: BatchHooks, loops: SplitLoops | None) -> None:
        """One epoch. A pool shares out its steps through `loops`."""
        step_for = functools.partial(self.steps.batch_step, "train", batches.data)
        if loops is None or not loops.may_share(batches.data):
            return run_epoch(batches, step_for, hooks)
        return run_epoch(batches, step_for, hooks, functools.partial(SplitWindowSteps, loops))

    def batch_hooks(self, kind: str, hooks: Callbacks) -> BatchHooks:
        return BatchHooks(hooks, kind, lambda: self.revealed(self.secret_logs(kind, batch=True)))

    def test(self, batches: Batches, hooks: Callbacks) -> tuple[dict[str, Any], dict[str, Any]]:
        """The logs as Secrets, and as callbacks see them."""
        hooks.begin("test")
        self.steps.action("reset_metrics").run()
        batches.restart()
        self.run("test", batches, self.batch_hooks("test", hooks))
        secrets = batches.data.unless_empty(self.secret_logs("test"))
        logs = self.revealed(secrets) if hooks.visibility.totals else {}
        hooks.call("on_test_end", logs)
        return secrets, logs

    def logs_step(self, kind: str, batch: bool = False) -> Step:
        return self.steps.logs(kind, batch)

    def secret_logs(self, kind: str, batch: bool = False) -> dict[str, Any]:
        step = self.logs_step(kind, batch)
        logs: dict[str, Any] = step.pack([self.runtime.stored(handle)[0] for handle in step.run()])
        return logs

    def revealed(self, logs: dict[str, Any]) -> dict[str, Any]:
        secrets = [leaf for leaf in tree.leaves(logs) if leaf is not None]
        values = (v if v.ndim else float(v) for v in self.runtime.values(secrets))
        plain: dict[str, Any] = tree.map_leaves(lambda s: s if s is None else next(values), logs)
        return plain


def _metrics_refused(cost: int, left: int, grant: str, fitting: bool) -> PolicyError:
    if grant == "void":
        return PolicyError("the table's grant is void; ask the owner for a new one")
    cause = {
        "bytes": f"these figures take {cost:,} bytes, and the table's grant has {left:,} left",
        "private": "a loss or a metric is computed from the rows without noise, and the table's "
        "grant lets back only models that were trained with privacy=",
        "default": "a loss or a metric depends on the rows, and the table's grant lets nothing "
        "back to the host",
    }[grant]
    instead = "Ask for fewer epochs' logs" if left else "Leave out reveal_logs"
    return PolicyError(
        f"{cause}. {f'{instead}, or seal' if fitting else 'Seal'} the figures for the owner: pass "
        "decrypt=False and return_dict=True to evaluate, and the result to box.export. If you have "
        "since got a wider grant, the model is still under the one that it was trained with: load "
        "the table with the new grant, then save and restore the model"
    )
