import pickle
import subprocess
import sys
import time

import psutil
import pytest

from gemma4_ft.findings import Notes
from gemma4_ft.pipeline.job import Job
from gemma4_ft.pipeline.validation import Checker
from gemma4_ft.read import Record
from tests.support.conversations import records

# No main guard, a thread, and an error for the warning that `fork` would give.
ENDLESS = """
import itertools, os, threading, time
from gemma4_ft.pipeline import stream
from tests.support.conversations import process_id
print("started", flush=True)
threading.Thread(target=time.sleep, args=(999,), daemon=True).start()
os.register_at_fork(before=lambda: print("forked", flush=True))
outcomes = stream.process(itertools.repeat({"text": "a"}), process_id, workers=2)
print(next(each.value for each in outcomes if each.value != os.getpid()), flush=True)
time.sleep(999)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows uses one process")
def test_workers_need_no_fork_or_main_guard_and_end_with_a_killed_parent(tmp_path, request):
    (tmp_path / "script.py").write_text(f"import sys; sys.path.insert(0, {str(request.config.rootpath)!r})" + ENDLESS)
    with psutil.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert parent.stdout.readline() == "started\n"
            worker = int(parent.stdout.readline())
            children = parent.children(recursive=True)
        finally:
            parent.kill()
    assert worker in [child.pid for child in children]
    deadline = time.monotonic() + 30
    while any(map(is_alive, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_work_that_has_been_used_gives_the_same_in_a_copy_made_by_pickle():
    checker, record = Checker(Job("tiny")), Record("data", 1, records(1)[0])
    facts = checker(0, record, Notes())
    assert pickle.loads(pickle.dumps(checker))(0, record, Notes()) == facts
