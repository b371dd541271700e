"""Every translated op gives PyTorch's values and gradients on the samples of its OpInfo.

By default, a few samples of each run, in float32. GLOVEBOX_OPINFO=all runs them all, in four
dtypes, and GLOVEBOX_OPINFO="sum nn.functional.relu" does so for those OpInfos alone.
"""

import os
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch_op_samples import SHAPES_ONLY, opinfos, own_cases, samples_of
from torch_opinfo import Findings, check, watched

from glovebox.torch import dispatch
from glovebox.torch.rules.registry import COMPOSITES, RULES, aten

WANTED = os.environ.get("GLOVEBOX_OPINFO", "").split()
DTYPES = [torch.float32, torch.int64, torch.float64, torch.bool]
QUICK_SAMPLES = 6
# Only a few of their samples reach some rule.
MORE_SAMPLES = dict.fromkeys(
    ["cdist", "nn.functional.embedding", "nn.functional.pad", "scatter"], 30
)
PINNED = {
    reason: set(names.split())
    for reason, names in tomllib.loads(Path(__file__).with_name("refused.toml").read_text()).items()
}
every_opinfo = pytest.mark.skipif(WANTED not in ([], ["all"]), reason="only some OpInfos ran")


def sweep(infos, device):
    findings = Findings()
    with watched() as trail:
        for info in infos:
            dtypes = [dtype for dtype in DTYPES if dtype in info.supported_dtypes("cpu")]
            most = None if WANTED else MORE_SAMPLES.get(info.name, QUICK_SAMPLES)
            for dtype in dtypes if WANTED else dtypes[:1]:
                samples, name = samples_of(info, dtype, most), info.full_name
                check(name, samples, device, trail, findings, with_values=name not in SHAPES_ONLY)
    return findings


@pytest.fixture(scope="module")
def findings(device):
    infos = [info for info in opinfos() if WANTED in ([], ["all"]) or info.full_name in WANTED]
    assert infos, f"there is no OpInfo named {WANTED}"
    found = sweep(infos, device)
    counts = {reason: names.total() for reason, names in found.refused.items()}
    print(f"{found.matched} samples of {len(infos)} OpInfos match. Pinned: {counts}")
    return found


@pytest.fixture(scope="module")
def own_findings(device):
    found = {name: Findings() for name in own_cases()}
    with watched() as trail:
        for name, samples in own_cases().items():
            check(name, samples, device, trail, found[name])
    return found


def test_every_sample_that_runs_matches(findings):
    assert findings.wrong == []


def test_every_sample_that_is_refused_is_pinned(findings):
    new = {why: set(names) - PINNED.get(why, set()) for why, names in findings.refused.items()}
    assert {why: names for why, names in new.items() if names} == {}


@pytest.mark.skipif(WANTED != ["all"], reason="it takes every sample")
def test_everything_that_is_pinned_is_refused(findings):
    stale = {why: names - set(findings.refused[why]) for why, names in PINNED.items()}
    assert {why: names for why, names in stale.items() if names} == {}


def test_the_cases_of_our_own_match(own_findings):
    assert [wrong for found in own_findings.values() for wrong in found.wrong] == []
    assert [name for name, found in own_findings.items() if found.refused] == []


@every_opinfo
def test_every_translated_op_is_reached(findings, own_findings):
    reached = findings.reached.union(*[found.reached for found in own_findings.values()])
    missed = sorted(map(str, {*RULES, *COMPOSITES} - reached))
    assert missed == [], "give each a case in tests/torch_op_samples.py, if it has no OpInfo"


@every_opinfo
def test_each_case_of_our_own_reaches_an_op_that_no_opinfo_does(findings, own_findings):
    assert [name for name, own in own_findings.items() if own.reached <= findings.reached] == []


@pytest.mark.parametrize(
    ("name", "op", "planted", "complaint"),
    [
        ("minimum", aten.minimum.default, lambda _: RULES[aten.maximum.default].function, "1 of"),
        ("tanh", aten.tanh_backward.default, lambda f: lambda *x: f(*x) * 1.001, "2 of 2"),
        ("sigmoid", aten.sigmoid_backward.default, lambda f: lambda *x: f(*x) * 1.001, "2 of 2"),
        ("eq", aten.eq.Tensor, lambda f: lambda *x: f(*x).astype("int64"), "not torch.bool"),
        ("randn", aten.randn.default, lambda f: lambda *x, **k: f(*x, **k) + 3, "distribution"),
    ],
)
def test_a_planted_fault_is_found(device, name, op, planted, complaint):
    infos = [info for info in opinfos() if info.full_name == name]
    rule = RULES[op]._replace(function=planted(RULES[op].function))
    with mock.patch.dict(RULES, {op: rule}), mock.patch.dict(dispatch._handlers):
        dispatch._handlers.pop(op, None)
        wrong = sweep(infos, device).wrong
    assert any(complaint in message for message in wrong)
    assert sweep(infos, device).wrong == []
