"""A result's names are laid out by the host, so the owner's reader checks them."""

import numpy as np
import pytest

import glovebox as gb
from glovebox.ops.categories import from_names
from glovebox.owner.chunked_reader import LazyArray
from glovebox.owner.legends import ResultNames
from glovebox.sealed.description import Codes, NameList, describe_result, result_contents
from glovebox.sealed.header import ArraySpec, Header

ABCD = int.from_bytes(b"abcd", "little")


def test_names_that_the_host_makes_open_as_text(owner, box, tmp_path):
    codes = owner.lend({"n": [1, 0, 2, -2, 9]}, box)["n"]
    box.export({"size": from_names(codes, ["klein", "groß", "=1+1"])}, path := owner.path())
    gb.owner.open(path, owner.key, tmp_path / "out.csv")
    assert owner.open(path)["size"].tolist() == ["groß", "klein", "=1+1", "", ""]
    assert "'=1+1" in (tmp_path / "out.csv").read_text("utf-8")
    assert b"klein" not in path.read_bytes()


@pytest.mark.parametrize(
    ("words", "lists"),
    [
        ([ABCD, 3, 1], [(1, 1)]),
        ([ABCD, 0, 99], [(1, 1)]),
        ([ABCD, 0, -1], [(1, 1)]),
        ([-1, 0, 4], [(1, 1)]),
        ([ABCD, 0, 20, 0, 20], [(1, 2)]),
        ([0, 0, 0, 0], [(0, 2), (1, 1)]),
    ],
    ids=["backwards", "past the end", "negative", "not text", "names overlap", "lists overlap"],
)
def test_a_bad_legend_is_refused(words, lists):
    codes = Codes(NameList(0, *own) for own in lists)
    with pytest.raises(gb.IntegrityError, match="bad legend"):
        ResultNames(["legend", codes], [LazyArray.of(np.int32(words))])


@pytest.mark.parametrize("entry", [[], [1, 0], [[0, 0, 1]], [[2, 0, 1]], [[1, 3, 1]], [[1, 0, 0]]])
def test_a_bad_list_of_names_is_refused(entry):
    def contents(entry):
        arrays = ArraySpec("codes", "int32", (4,)), ArraySpec("names", "int32", (4,))
        text = describe_result([entry, "legend"])
        return result_contents(
            Header(b"", "result", (), arrays=arrays, version=2, description=text)
        )

    assert contents([[1, 2, 1]])[0] == ((1, 2, 1),)
    with pytest.raises(gb.IntegrityError, match="bad description"):
        contents(entry)
