"""What `grant --epsilon` tells an owner that its bound leaves out."""

import json
from pathlib import Path

import pytest

import glovebox as gb

JOB = {"name": "job", "type": "string", "categories": ["clerk", "nurse"]}
AGE = {"name": "age", "type": "integer", "constraints": {"minimum": 0, "maximum": 120}}
PRIVATE = {"epsilon": 1, "delta": 1e-5}


@pytest.fixture
def grant(served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gb.owner.keygen("key")
    Path("staff.csv").write_text("job,age\n" + "clerk,34\nnurse,41\n" * 15)

    def grant(*fields, **policy):
        declared = {}
        if fields:
            Path("schema.json").write_text(json.dumps({"fields": fields}))
            declared = {"schema": "schema.json"}
        gb.owner.seal("staff.csv", "key", "staff.sealed", **declared)
        where = {"enclave": served.address, "trust_key": served.fingerprint}
        return gb.owner.grant("staff.sealed", "key", "staff.grant", **where, **policy)

    return grant


def test_without_a_schema_it_says_what_is_not_covered_and_the_remedy(grant):
    (warning,) = [line for line in grant(**PRIVATE).splitlines() if "WARNING" in line]
    assert "does not cover the types, formats and categories of this table's columns" in warning
    assert "`glovebox schema`" in warning
    assert "--schema" in warning


@pytest.mark.parametrize("policy", [{}, {"reveal_bytes": 8}, {"open": True}], ids=str)
def test_a_grant_that_promises_no_bound_has_no_such_warning(grant, policy):
    assert "--schema" not in grant(**policy)


def test_with_a_schema_it_says_that_the_schema_is_public(grant):
    said = grant(JOB, AGE, **PRIVATE)
    assert "WARNING" not in said
    assert "does not cover the schema, which is public" in said
    assert "each column's category names. They also see the declared range of 'age'." in said


def test_a_text_column_without_declared_categories_is_named(grant):
    said = grant({"name": "job", "type": "string"}, AGE, **PRIVATE)
    assert "does not cover the types, formats and categories of 'job', which" in said
