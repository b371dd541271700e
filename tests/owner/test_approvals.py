"""A joint result, checkpoint or scorer opens with every owner's key or approval, and no less."""

import io
import json
import stat
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scorers import Parts, export
from support import Owner
from whole_files import seal_arrays

import glovebox as gb
from glovebox.cli.main import main
from glovebox.host import runtime_of
from glovebox.owner.opening import convert
from glovebox.sealed.approval import file_id, own_shares, parse_approval
from glovebox.sealed.files import read_header, read_owner_key
from glovebox.sealed.header import MAC_SIZE
from glovebox.sealed.keys import combine_shares
from glovebox.sealed.records import RecordCipher
from glovebox.training import checkpoint
from glovebox.training.encodings import TrainedOn
from glovebox.training.state import State
from glovebox.training.variables import ArrayVariable

NORTH = {
    "id": ["n1", "n2", "n3"],
    "day": np.array(["2020-01-31", "2021-06-01", "1999-12-31"], "M8[D]"),
    "job": ["welder", "nurse", "welder"],
    "illness": ["gout", "mumps", "gout"],
    "pay": [1.0, 2.0, 3.0],
}
SOUTH = {"town": ["Ayr", "Köln", "Ayr"], "rent": [10.0, 20.0, 30.0]}


def header_of(path):
    return read_header(io.BytesIO(path.read_bytes()))


def approved(owner, path):
    gb.owner.approve(path, owner.key, approval := owner.path())
    return approval


def table_key(owner, id=None):
    key = read_owner_key(owner.key)
    return key.new_table_key() if id is None else key.table_key(id)


def written(path, tables, **arrays):
    path.write_bytes(b"".join(seal_arrays("result", arrays or {"x": np.arange(3)}, tables)))
    return path


class Room:
    """Two owners' tables in one enclave, under default grants, and a result of both."""

    def __init__(self, box, served, folder):
        self.box, self.served = box, served
        self.a, self.b, self.host = (Owner(folder / name) for name in ("a", "b", "host"))
        pd.DataFrame(NORTH).to_csv(north := folder / "north.csv", index=False)
        self.files = {
            self.a: self.a.seal(north, id=["id"], missing=["-999"]),
            self.b: self.b.seal(SOUTH),
        }
        self.ids = {owner: header_of(path).tables[0] for owner, path in self.files.items()}
        self.north, self.south = (self.load(owner, box) for owner in self.files)
        self.result = self.export()

    def load(self, owner, box):
        return box.load(self.files[owner], grant=owner.grant(self.files[owner], self.served))

    def export(self):
        columns = {name: self.north[name] for name in ("id", "day", "job")}
        columns |= {"town": self.south["town"], "sum": self.north["pay"] + self.south["rent"]}
        self.box.export(columns, path := self.host.path())
        return path


@pytest.fixture(scope="module")
def room(served, tmp_path_factory):
    with served.connect() as box:
        yield Room(box, served, tmp_path_factory.mktemp("room"))


def assert_is_the_result(found):
    assert list(found) == ["id", "day", "job", "town", "sum"]
    for name, cells in {**NORTH, **SOUTH, "sum": [11, 22, 33]}.items():
        if name in found:
            np.testing.assert_array_equal(found[name], cells)


def refusal(path, key=None, approval=None):
    """The message, which is the same whether the file is read whole or in parts."""
    messages = set()
    for opener in gb.owner.open, convert:
        with pytest.raises(gb.IntegrityError) as caught:
            opener(path, key, output := path.with_suffix(".npz"), approval=approval)
        assert not output.exists()
        messages.add(str(caught.value))
    (message,) = messages
    return message


def test_every_mix_of_keys_and_approvals_opens_names_dates_and_ids(room, tmp_path):
    a, b = room.a.key, room.b.key
    by_a, by_b = approved(room.a, room.result), approved(room.b, room.result)
    ways = [([a, b], None), ([b, a, b], ()), (a, by_b), ([b], [by_a]), (None, [by_b, by_a])]
    for key, approval in [*ways, ([room.host.key, a], [by_a, by_b, by_b])]:
        assert_is_the_result(gb.owner.open(room.result, key, approval=approval))
    convert(room.result, b, tmp_path / "out.csv", approval=by_a)
    assert (tmp_path / "out.csv").read_text().replace('"', "").splitlines()[2] == (
        "n2,2021-06-01,nurse,Köln,22.0"
    )


def test_one_owner_opens_nothing_and_is_told_whose_table_is_missing(room):
    for one, other in (room.a, room.b), (room.b, room.a):
        own = approved(one, room.result)
        for key, approval in (one.key, None), (None, own), ([one.key, room.host.key], [own, own]):
            said = refusal(room.result, key, approval)
            assert f"none for table {room.ids[other].hex()}." in said
            assert room.ids[one].hex() not in said


def test_an_approval_of_another_result_opens_nothing(room):
    approval = approved(room.a, room.export())
    assert f"{approval} approves another file" in refusal(room.result, room.b.key, approval)
    # Nor does its share, whatever file the approval claims to be for.
    moved = replace(parse_approval(approval.read_bytes()), file=file_id(header_of(room.result)))
    approval.write_bytes(moved.encode())
    assert f"{approval} is damaged or forged" in refusal(room.result, room.b.key, approval)
    header = header_of(room.result)
    shares = [*moved.shares.values(), *own_shares(header, read_owner_key(room.b.key)).values()]
    with pytest.raises(gb.IntegrityError):
        RecordCipher(header, combine_shares(shares, header.salt))


def test_an_approval_of_an_edited_header_opens_nothing(room, tmp_path):
    whole, header = room.result.read_bytes(), header_of(room.result)
    edited, output, honest = tmp_path / "edited", tmp_path / "a", approved(room.a, room.result)
    accepted = []
    for place in range(len(header.raw)):
        edited.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises((gb.IntegrityError, gb.UnsupportedError)):
            gb.owner.open(edited, room.b.key, approval=honest)
        try:
            gb.owner.approve(edited, room.a.key, output)
        except (gb.IntegrityError, gb.UnsupportedError):
            assert not output.exists()
            continue
        accepted.append(place)
        for path in room.result, edited:
            with pytest.raises(gb.IntegrityError):
                gb.owner.open(path, room.b.key, approval=output)
        output.unlink()
    # An owner can check all that the header says, but neither the other's tag nor the MAC.
    assert len(accepted) == 32 + MAC_SIZE
    assert min(accepted) >= len(header.raw) - len(header.tags) - MAC_SIZE


def test_a_filtered_result_is_shown_with_its_most_rows_and_opens_with_the_kept_ones(room, tmp_path):
    both = room.north.assign(rent=room.north["pay"] * room.south["rent"].min())
    room.box.export(both.loc[both["rent"] > 15, ["job", "rent"]], path := tmp_path / "kept")
    said = gb.owner.approve(path, room.a.key, approval := tmp_path / "approval")
    assert said.count("[3], filtered: at most 3 rows") == said.count("\n  '") == 2
    assert gb.owner.open(path, room.b.key, approval=approval)["job"].tolist() == NORTH["job"][1:]


def test_a_join_goes_with_its_count_of_repeated_keys(room, tmp_path, caplog):
    sealed = room.b.seal({"id": ["n3", "n1", "n3"], "rent": [7, 8, 9]}, id=["id"])
    rents = room.box.load(sealed, grant=room.b.grant(sealed, room.served))
    room.box.export(room.north.merge(rents, on="id"), path := tmp_path / "joined")
    said = gb.owner.approve(path, room.b.key, approval := tmp_path / "approval")
    assert "one count, of the repeated keys in a merge" in said
    found = gb.owner.open(path, room.a.key, approval=approval)
    assert (found["id"].tolist(), found["rent"].tolist()) == (["n1", "n3"], [8, 7])
    assert "1 row repeats a key" in caplog.text


def test_an_altered_cell_is_noticed(room, tmp_path):
    data = bytearray(room.result.read_bytes())
    data[len(header_of(room.result).raw)] ^= 1
    (path := tmp_path / "altered").write_bytes(data)
    assert "altered or damaged" in refusal(path, room.b.key, approved(room.a, path))


def test_an_approval_gives_away_no_key_and_no_other_columns_names(room):
    path, header = approved(room.a, room.result), header_of(room.result)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    owner, data = read_owner_key(room.a.key), path.read_bytes()
    assert owner.secret not in data
    assert owner.table_key(room.ids[room.a]).key not in data
    assert "approves another file" in refusal(room.files[room.a], approval=path)

    shares = parse_approval(data).shares | own_shares(header, read_owner_key(room.b.key))
    cipher = RecordCipher(header, combine_shares(shares.values(), header.salt))
    stream = io.BytesIO(room.result.read_bytes()[len(header.raw) :])
    plain = b"".join(
        cipher.open(at, stream.read(cipher.sealed_size(at))) for at in range(header.records)
    )
    assert [name in plain for name in (b"welder", b"gout", b"mumps")] == [True, False, False]


def test_three_owners_of_whom_one_has_two_tables(tmp_path):
    a, b, c = (Owner(tmp_path / name) for name in "abc")
    tables = [table_key(owner) for owner in (a, b, a, c)]
    path = written(tmp_path / "joint", tables)
    by_a, by_b, by_c = (approved(owner, path) for owner in (a, b, c))
    assert set(parse_approval(by_a.read_bytes()).shares) == {tables[0].id, tables[2].id}
    for key, approval in (c.key, [by_b, by_a]), ([a.key, c.key], by_b), (None, [by_c, by_a, by_b]):
        assert gb.owner.open(path, key, approval=approval)["x"].tolist() == [0, 1, 2]
    said = refusal(path, b.key, by_c)
    assert [table.id.hex() in said for table in tables] == [True, False, True, False]


def test_one_owner_of_all_the_tables_needs_nobody_and_is_told_so(owner):
    path = written(owner.path(), [table_key(owner), table_key(owner)])
    assert owner.open(path)["x"].tolist() == [0, 1, 2]
    said = gb.owner.approve(path, owner.key, approval := owner.path())
    assert "the approval alone opens it" in said
    assert gb.owner.open(path, approval=approval)["x"].tolist() == [0, 1, 2]


def test_a_table_with_a_copied_id_stands_in_for_nobody(room, tmp_path):
    a, b = (table_key(owner, room.ids[owner]) for owner in (room.a, room.b))
    twin = table_key(room.host, b.id)
    beside = written(tmp_path / "beside", [a, b, twin])
    with pytest.raises(gb.IntegrityError, match="the same id"):
        approved(room.a, beside)
    for keys in [room.a.key, room.host.key], [room.a.key, room.b.key]:
        assert f"none for table {b.id.hex()}" in refusal(beside, keys)

    # Only the id's true owner can see through this one, which is why approvals go straight there.
    instead = written(tmp_path / "instead", [a, twin])
    assert "None of this result's 2 tables" in refusal(
        instead, room.b.key, approved(room.a, instead)
    )


def test_a_host_cannot_pass_off_a_file_of_its_own_tables(room, tmp_path):
    forged = written(tmp_path / "forged", [table_key(room.host, id) for id in room.ids.values()])
    with pytest.raises(gb.IntegrityError, match="None of this result's 2 tables"):
        approved(room.a, forged)
    assert f"sealed under {room.a.key}" in refusal(forged, room.a.key, approved(room.host, forged))


def test_a_file_of_one_table_opens_with_its_key_among_others_and_takes_no_approval(room, tmp_path):
    room.box.export({"pay": room.north["pay"]}, result := tmp_path / "result")
    for path, words in (result, "needs no approval"), (room.files[room.a], "glovebox grant"):
        assert gb.owner.open(path, [room.b.key, room.a.key])["pay"].tolist() == NORTH["pay"]
        assert "None of the keys opens" in refusal(path, [room.b.key, room.host.key])
        with pytest.raises(gb.UnsupportedError, match=words):
            approved(room.a, path)


def test_a_joint_checkpoint_restores_with_both_tables_and_opens_by_approval(room, tmp_path):
    variables = {name: ArrayVariable(name, np.zeros(3)) for name in ("both", "north")}
    runtime, path = runtime_of(room.box), tmp_path / "checkpoint"
    values = runtime.handles([room.north["pay"] * room.south["rent"], -room.north["pay"]])
    (state := State(runtime.session)).replace(
        list(variables.values()), values, TrainedOn.tables([])
    )
    checkpoint.save(state, variables, path)
    assert "none for table" in refusal(path, room.a.key)
    found = gb.owner.open(path, room.b.key, approval=approved(room.a, path))
    assert found["both"].tolist() == [10, 40, 90]

    with room.served.connect() as box:
        runtime = runtime_of(box)
        room.load(room.a, box)
        with pytest.raises(gb.PolicyError, match="a live grant for each table"):
            checkpoint.Checkpoint(runtime.session, path)
        room.load(room.b, box)
        restored = checkpoint.Checkpoint(runtime.session, path).values
        for name, handle in restored.items():
            box.export({name: runtime.stored(handle)}, tmp_path / name)
    assert room.a.open(tmp_path / "north")["north"].tolist() == [-1, -2, -3]
    assert "none for table" in refusal(tmp_path / "both", room.a.key)
    assert gb.owner.open(tmp_path / "both", [room.a.key, room.b.key])["both"][2] == 90


@pytest.fixture(scope="module")
def scorer(room):
    """It reads the north's columns, and has the south's mean rent as a weight."""
    x, rent = room.north.features(["job"]), room.box.compute(room.south["rent"].mean())
    x = gb.concatenate([x, room.north["pay"][:, None].astype("float32")], 1)
    return export(room.box, x, room.host.path(), lambda x: x @ np.array([100, 200, 1.0]) + rent)


NEW = {"job": ["nurse", "welder", "judge"], "pay": [1.0, 2.0, 3.0]}


def test_a_joint_scorer_reads_another_owners_categories_by_approval(room, scorer):
    said = gb.owner.approve(scorer, room.a.key, by_a := room.a.path())
    assert "All the category names of 'job' go with it" in said
    by_b = approved(room.b, scorer)
    for key, approval in (room.b.key, by_a), (room.a.key, by_b), (None, [by_a, by_b]):
        assert gb.owner.score(scorer, NEW, key, approval=approval)["score"].tolist() == [
            121,
            222,
            23,
        ]
    with pytest.raises(gb.IntegrityError, match=r"This scorer depends on 2 tables.*none for table"):
        gb.owner.score(scorer, NEW, room.b.key)
    stored = b"".join(map(bytes, Parts(scorer, room.a.key, room.b.key).arrays.values()))
    assert [name in stored for name in (b"welder", b"gout")] == [True, False]


def test_a_joint_scorer_reads_cells_as_its_table_was_read(room, scorer, tmp_path):
    (table := tmp_path / "new.csv").write_text("job,pay\nnurse,-999\nnurse,1\n")
    scores = gb.owner.score(scorer, table, room.b.key, approval=approved(room.a, scorer))
    np.testing.assert_array_equal(scores["score"], [np.nan, 121])


def same_name_twice(parts):
    parts.arrays["legend 0"][-2:] = parts.arrays["legend 0"][-4:-2]


@pytest.mark.parametrize(
    "change",
    [
        lambda parts: parts.description.pop("names"),
        lambda parts: parts.description["names"].pop(),
        lambda parts: parts.description["names"].reverse(),
        lambda parts: parts.description["names"][0].__setitem__(0, 0),
        lambda parts: parts.description["names"][0].__setitem__(2, 1),
        same_name_twice,
    ],
)
def test_a_joint_scorers_names_are_checked(room, scorer, tmp_path, change):
    keys = [room.a.key, room.b.key]
    change(parts := Parts(scorer, *keys))
    with pytest.raises(gb.IntegrityError, match="damaged or forged"):
        gb.owner.score(parts.seal(tmp_path / "forged"), NEW, keys)


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        assert main(list(map(str, words))) == status
        return "".join(capsys.readouterr())

    return run


def test_the_commands(room, scorer, run, tmp_path):
    by_a, output = tmp_path / "a.approval", tmp_path / "out.csv"
    said = run("approve", room.result, "--key", room.a.key, "-o", by_a)
    size = sum(map(header_of(room.result).record_size, range(header_of(room.result).records)))
    for words in (
        f"{room.ids[room.a].hex()}  yours\n",
        f"{room.ids[room.b].hex()}  sealed under another key\n",
        f"It holds {size:,} bytes",
        "  'id': id [3]\n  'day': date [3]\n  'job': category [3]\n",
        "  'sum': float64 [3]\nCategory names go with 'job', 'town':",
        "any of your rows",
    ):
        assert words in said.split("Wrote")[0]

    opening = ["open", room.result, "-o", output]
    assert "--approval" in run(*opening, "--key", room.b.key, status=1)
    assert "required: --key" in run(*opening, status=2)
    assert "Pass it with --approval" in run(*opening, "--key", by_a, status=1)
    assert "Pass it with --key" in run(*opening, "--approval", room.a.key, status=1)
    assert "not an approval" in run(*opening, "--approval", room.result, status=1)
    for flags in ["--approval", by_a], ["--key", room.a.key]:
        run(*opening, "--key", room.b.key, *flags)
        assert "Köln" in output.read_text()
        output.unlink()

    shown = [json.loads(run("inspect", path, "--json")) for path in (room.result, by_a)]
    id = file_id(header_of(room.result)).hex()
    tables = [room.ids[room.a].hex()]
    assert shown[1] == {"kind": "approval", "version": 1, "file": id, "tables": tables}
    assert (shown[0]["file"], shown[0]["version"]) == (id, 3)
    assert all(
        f"File id: {id}" in x for x in (said, run("inspect", by_a), run("inspect", room.result))
    )

    (table := tmp_path / "new.csv").write_text("job,pay\nnurse,1.5\n")
    run("approve", scorer, "--key", room.a.key, "-o", by_a)
    run("score", scorer, table, "--key", room.b.key, "--approval", by_a, "-o", output)
    assert output.read_text().endswith("121.5\n")
    assert "with 1 number as weights" in run("inspect", scorer)


def test_no_output_replaces_a_key_an_input_or_the_result(room, tmp_path):
    (approval := tmp_path / "a.csv").write_bytes(approved(room.a, room.result).read_bytes())
    with pytest.raises(FileExistsError):
        gb.owner.open(room.result, room.b.key, approval, approval=approval)
    for output in room.result, room.a.key, room.b.key, room.files[room.a]:
        with pytest.raises(FileExistsError):
            gb.owner.approve(room.result, room.a.key, output)


def test_the_hosts_text_cannot_drive_the_terminal_or_pass_for_a_line(owner):
    names = ["\x1b[2J\x9b1A\u202e", "x\n  00  yours\r", " " * 500 + "It is safe."]
    arrays = dict.fromkeys(names, np.ones(1))
    path = written(owner.path(), [table_key(owner), table_key(owner)], **arrays)
    lines = gb.owner.approve(path, owner.key, owner.path()).split("\n")
    assert all(map(str.isprintable, lines))
    assert [line[:3] for line in lines[4:8]] == ["  '"] * 3 + ["Fil"]
    assert "safe" not in lines[6]


def test_a_damaged_approval_is_refused_by_name(room, tmp_path):
    whole, path = approved(room.a, room.result).read_bytes(), tmp_path / "damaged"
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole)))
    for data in [*flipped, whole[:-1], whole + b"0", b""]:
        path.write_bytes(data)
        with pytest.raises((gb.IntegrityError, gb.UnsupportedError), match=str(path)):
            gb.owner.open(room.result, room.b.key, approval=path)
    path.write_bytes(whole.replace(b"/1\n", b"/2\n", 1))
    with pytest.raises(gb.UnsupportedError, match="Upgrade"):
        gb.owner.open(room.result, room.b.key, approval=path)
