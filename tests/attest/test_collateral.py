"""Intel's collateral is downloaded by the real dcap-qvl, from a mock service."""

import json
import subprocess
import sys

import pytest
from mock_collateral import MADE_UP, made_up_quote, service

import glovebox as gb
from glovebox.attest import intel

QUOTE = made_up_quote()
COUNT_THREADS = """
import sys, psutil
from glovebox.attest import intel
before = psutil.Process().num_threads()
intel.fetch_collateral(sys.argv[1], sys.stdin.buffer.read(), 60)
print(psutil.Process().num_threads() - before, len(psutil.Process().children()))
"""


def test_it_comes_from_the_named_url():
    with service(MADE_UP) as (url, asked):
        found = json.loads(intel.fetch_collateral(url, QUOTE, 60))
    assert {name: found[name] for name in MADE_UP} == MADE_UP
    assert any("/v4/tcb?fmspc=00906ED50000" in path for path in asked)


def test_no_thread_is_left_to_crash_the_interpreter_at_exit():
    with service(MADE_UP) as (url, _):
        left = subprocess.check_output([sys.executable, "-c", COUNT_THREADS, url], input=QUOTE)
    assert left.split() == [b"0", b"0"]


@pytest.mark.parametrize(
    ("path", "timeout", "words"),
    [("/absent", 60, "404"), ("/silent", 0.5, "no answer in time"), ("/\0", 60, "null byte")],
)
def test_a_failure_names_its_cause(path, timeout, words):
    with service(MADE_UP) as (url, _), pytest.raises(gb.AttestationError, match=words):
        intel.fetch_collateral(url + path, QUOTE, timeout)
