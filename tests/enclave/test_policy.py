"""Under the default policy no value that depends on a table comes back."""

import numpy as np
import pytest
from support import Owner, Served, people, statistics_of

import glovebox as gb
from glovebox.core.program import Instruction, Program
from glovebox.core.secret import placeholder
from glovebox.core.types import FLOAT64, TensorType
from glovebox.enclave.policy import INTERNAL_ERROR
from glovebox.primitives.shape import Reshape
from glovebox.training.loop import Loop


@pytest.fixture
def table(owner, remote, served):
    return owner.lend(people(), remote, served)


def gradient_for_plain_weights(table, box):
    weights = box.encrypt(np.ones(2))
    return gb.grad(gb.sum(table[["age", "hours"]] @ weights), weights)


DERIVED = {
    "a column": lambda t, box: t["age"],
    "one cell": lambda t, box: t["job"][0],
    "a mean": lambda t, box: gb.mean(t["hours"]),
    "one bit": lambda t, box: gb.any(t["age"] > 50),
    "times zero": lambda t, box: t["hours"] * 0,
    "minus itself": lambda t, box: t["age"] - t["age"],
    "an empty slice": lambda t, box: t["age"][:0],
    "as a condition": lambda t, box: gb.where(t["rich"], 1, 2),
    "as an index": lambda t, box: gb.take(np.arange(3), t["job"]),
    "a branch not taken": lambda t, box: gb.where(False, t["hours"], 0.0),
    "behind stop_gradient": lambda t, box: gb.stop_gradient(t["hours"]),
    "computed first": lambda t, box: box.compute(t["age"] + 1),
    "encrypted again": lambda t, box: box.encrypt(t["age"]),
    "features": lambda t, box: t.features(["job", "age"]),
    "the statistics": lambda t, box: statistics_of(t),
    "a split": lambda t, box: t.split(0.5)[1]["age"],
    "a gradient": gradient_for_plain_weights,
    "beside a free value": lambda t, box: [box.encrypt(1.0), {"x": t["age"]}],
}


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_a_derived_value_is_refused(table, remote, derive):
    with pytest.raises(gb.PolicyError, match=r"box\.export"):
        remote.decrypt(derive(table, remote))
    assert remote.decrypt(remote.encrypt(2.0) + 1) == 3


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_an_open_grant_lets_the_same_value_out(owner, remote, served, derive):
    table = owner.lend(people(), remote, served, open=True)
    assert "Secret" not in repr(remote.decrypt(derive(table, remote)))


def test_labels_belong_to_values_and_not_to_programs(table, remote):
    mine, mixed = remote.compute([remote.encrypt(2.0) * 3, table["age"] * 3])
    assert remote.decrypt(mine) == 6
    with pytest.raises(gb.PolicyError):
        remote.decrypt(mixed)


def test_a_cached_program_is_labelled_anew_on_each_run(table, remote):
    assert remote.decrypt(remote.encrypt(np.zeros(len(table))) + 1).sum() == len(table)
    with pytest.raises(gb.PolicyError):
        remote.decrypt(table["hours"] + 1)


def test_an_open_table_does_not_open_a_closed_one(table, remote, served, tmp_path):
    own = Owner(tmp_path / "host").lend(people(), remote, served, open=True)
    assert own.budget.open
    assert not table.budget.open
    with pytest.raises(gb.PolicyError):
        remote.decrypt(own["age"] + table["age"])


def test_a_label_travels_through_the_state_of_a_loop(table, remote):
    """The table reaches `c` only on the third step, by way of `a` and `b`."""
    a, b, c, d = (placeholder(TensorType((), FLOAT64)) for _ in range(4))
    carried = [(a, table["hours"][0]), (b, a), (c, b), (d, d + 1)]
    state, _ = Loop(remote._session, carried, [], [], []).run(3, [np.zeros(())] * 4)
    assert remote._session.download(state[3:]) == [3]
    for handle in state[:3]:
        with pytest.raises(gb.PolicyError):
            remote._session.download([handle])


def test_the_host_cannot_talk_a_label_away(table, remote):
    handle = table["age"]._node.handle()
    handle.free = True
    program = Program((handle.type,), (Instruction(Reshape((len(table), 1)), (0,)),), (1,))
    with pytest.raises(gb.PolicyError):
        remote._session.run(program, [handle], [None])


def test_another_connection_cannot_name_our_values(table, served):
    with served.connect() as other, pytest.raises(gb.EnclaveError, match="holds no value"):
        other._session.download([table["age"]._node.handle()])


def test_only_the_owner_opens_an_export(table, remote, owner, tmp_path):
    remote.export(
        {"twice": table["age"] * 2, "mean": gb.mean(table["hours"])}, path := owner.path()
    )
    opened = owner.open(path)
    np.testing.assert_array_equal(opened["twice"], people()["age"] * 2)
    np.testing.assert_allclose(opened["mean"], people()["hours"].mean())
    assert (people()["age"] * 2).tobytes()[:32] not in path.read_bytes()
    with pytest.raises(gb.IntegrityError):
        Owner(tmp_path / "host").open(path)


def test_a_value_of_no_table_has_no_owner_to_export_to(box, tmp_path):
    with pytest.raises(gb.UnsupportedError, match="no sealed table"):
        box.export({"x": box.encrypt(1.0)}, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_grant_is_for_one_enclave(owner, box, served):
    sealed = owner.seal(people())
    with pytest.raises(gb.IntegrityError, match="another enclave"):
        box.load(sealed, grant=owner.grant(sealed, served))


def test_the_owners_key_never_goes_to_a_remote_enclave(owner, remote):
    sealed = owner.seal(people())
    with pytest.raises(gb.PolicyError, match="embedded enclave only"):
        remote.load(sealed, key=owner.key)
    with pytest.raises(gb.IntegrityError, match="not a grant"):
        remote.load(sealed, grant=owner.key)


FAULTY_SERVER = """
import sys
import glovebox.primitives
from glovebox.cli.main import main
from glovebox.core.op import OPS
from glovebox.errors import ShapeError

def fail(x, out):
    raise ShapeError(f"saw {x}")

OPS["cumsum"].kernel = staticmethod(fail)
sys.exit(main(["serve"]))
"""


def test_a_kernel_that_fails_gives_one_fixed_message_and_voids_its_grants(owner):
    with Served(command=("-c", FAULTY_SERVER)) as server, server.connect() as box:
        sealed = owner.seal(people())
        grant = owner.grant(sealed, server)
        table, bystander = box.load(sealed, grant=grant), owner.lend(people(), box, server)
        with pytest.raises(gb.EnclaveError) as caught:
            box.compute(gb.cumsum(table["hours"], 0))
        assert str(caught.value) == INTERNAL_ERROR
        for attempt in (
            lambda: box.compute(table["age"] + 1),
            lambda: box.export({"age": table["age"]}, owner.path()),
            lambda: server.connect().load(sealed, grant=grant),
        ):
            with pytest.raises(gb.PolicyError, match="void"):
                attempt()
        assert box.compute(bystander["age"] + 1).shape == (40,)
        assert server.stop() == b""
