"""Run folders in a bucket, whose jobs meet faults, and are killed or pre-empted."""

import os
import random
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

import pytest
import torch

from faults import orders
from faults.campaign import WHOLE, Campaign, Step, StepAfterKills, problems_of
from faults.crew import ProductError
from faults.folder import examine_run
from faults.rules import DENIED, bad_weather, nth_request
from harness import assert_same_tensors, shardwright
from native_reader import Checkpoint
from programs import run
from proxy import ERROR_IN_200, SLOW_DOWN, Answer, CutShort, Proxy
from trainer_jobs import RANKS, Job, trainer

pytest_plugins = ["faults.fixtures"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

KILLS = int(os.environ.get("SHARDWRIGHT_KILLS", "3"))
STEPS = [
    Step("first", 1, steps=(), step=1, keep=2),
    Step("retention", 2, steps=(1, 2), step=3, keep=2, behind=True),
    Step("own-step-again", 1, steps=(1, 2), step=2, keep=2),
    Step("other-job's-step-again", 1, steps=(2,), step=2, resumes=False, precious=(2,)),
    Step("rollback", 1, steps=(1, 5, 6), step=2, back_to=1, precious=(1, 5, 6)),
    StepAfterKills("after-kills", 2, steps=(1, 2), step=3, keep=2),
]


@pytest.mark.parametrize("scene", STEPS, ids=str)
def test_whichever_request_fails_the_run_has_its_old_or_its_new_step(crew, in_bucket, scene):
    assert problems_of(crew, in_bucket, scene) == []


def test_a_claim_that_cannot_be_withdrawn_goes_with_the_next_save(crew, in_bucket):
    campaign = Campaign(crew, in_bucket, STEPS[0])
    claims = [one for one in campaign.requests if one.method == "DELETE" and ".claim-" in one.key]
    assert {campaign.trial("refused", one.number) for one in claims} == {None}


def save_beside_a_rival(crew, folder, number, resumes, rivals_step):
    """Saves step 2 again, while another job saves a step just before the request with `number`."""
    rival, saves = crew.job(folder.env, first=1), []
    Step("", 1, steps=(1, 2), step=2).fill(rival, folder)
    rival(orders.open_run, folder.url(""), keep=1)

    def let_rival_in(request):
        if request.number == number:
            saves.append(pool.submit(rival, orders.save_step, rivals_step, 60))
            wait(saves, 1)  # It cannot finish if the run is locked.

    with Proxy(folder.server.endpoint) as proxy, ThreadPoolExecutor(1) as pool:
        job = crew.job(proxy.env)
        job(orders.open_run, folder.url(""), keep=1, resume=resumes)
        proxy.clear()
        proxy.rule = let_rival_in
        job(orders.save_step, 2, 50)
        for save in saves:
            save.result()
        return proxy.requests


@pytest.mark.parametrize("resumes", [True, False], ids=["resumed", "started anew"])
@pytest.mark.parametrize("rivals_step", [2, 3], ids=["replaced", "pruned"])
def test_a_step_can_be_saved_again_while_another_job_takes_it_away(
    crew, in_bucket, resumes, rivals_step
):
    alone = save_beside_a_rival(crew, in_bucket, None, resumes, rivals_step)
    reads = [one for one in alone if one.method == "GET" and one.key.endswith("step_2/index.h5")]
    assert reads
    for request in alone if WHOLE else reads[:1]:
        in_bucket.clear()
        made = len(save_beside_a_rival(crew, in_bucket, request.number, resumes, rivals_step))
        with in_bucket.copy() as root:
            seeds, strays = examine_run(root)
        assert strays == [], request
        if made < request.number:
            break
        # Only the rival's later step can push this job's out.
        assert 60 in seeds.values(), request
        assert 50 in seeds.values() or rivals_step == 3, request


def test_a_run_keeps_its_promises_when_a_tenth_of_the_requests_fail(crew, in_bucket):
    with Proxy(in_bucket.server.endpoint, bad_weather("run")) as proxy:
        job, last = crew.job(proxy.env, 3), 40 if WHOLE else 4
        for step in range(1, last + 1):
            resumed = job(orders.open_run, in_bucket.url(""), keep=2)
            assert resumed == ([step - 1, step - 1, []] if step > 1 else [None, -1, []])
            assert job(orders.save_step, step, behind=step % 2 == 0) == []
    with in_bucket.copy() as root:
        assert examine_run(root) == ({f"step_{n}": n for n in (last - 1, last)}, [])
    assert in_bucket.open_uploads() == []


def test_a_wrong_bucket_is_no_first_start(crew, in_bucket):
    for url in ("s3://no-such-bucket/run", "s3://no-such-bucket"):
        error = str(crew.job(in_bucket.env, 2).error_of(orders.open_run, url))
        assert re.search(f"IoError: .*{url}.*HTTP 404.*no such bucket", error)


@pytest.mark.parametrize(
    "fault",
    [DENIED, SLOW_DOWN, ERROR_IN_200, CutShort(), Answer(200, body=b""), Answer(404, body=b"")],
    ids=["denied", "slow", "error in 200", "cut short", "empty", "bare 404"],
)
def test_a_listing_that_fails_is_no_first_start(crew, in_bucket, fault):
    Step("", 1, steps=(1,), step=2).fill(crew.job(in_bucket.env), in_bucket)
    with Proxy(in_bucket.server.endpoint) as proxy:
        proxy.rule = lambda request: fault if request.operation == "ListObjects" else None
        error = crew.job(proxy.env, 2, attempts=1).error_of(orders.open_run, in_bucket.url(""))
    assert re.search(f"IoError: .*{in_bucket.bucket}.*cannot list", str(error))


@pytest.mark.parametrize("fault", [DENIED, SLOW_DOWN], ids=["denied", "slow"])
def test_a_step_that_cannot_be_fetched_is_not_passed_over_as_damaged(crew, in_bucket, fault):
    Step("", 1, steps=(1, 2), step=3).fill(crew.job(in_bucket.env), in_bucket)
    for number in range(1, 100):
        with Proxy(in_bucket.server.endpoint, nth_request(number, fault, 1)) as proxy:
            job = crew.job(proxy.env, attempts=1)
            job.start(orders.open_run, in_bucket.url(""))
            try:
                assert job.finish() == [[2, 2, []]], proxy.requests[number - 1]
            except ProductError as error:
                assert str(error).startswith("IoError")
        if len(proxy.requests) < number:
            break
    assert 3 < number < 99


def test_a_run_of_over_a_thousand_steps_is_listed_whole(crew, in_bucket):
    # The real step's name sorts after all the others, so it is on the last page.
    Step("", 1, steps=(9999,), step=0).fill(crew.job(in_bucket.env), in_bucket)
    index, older = in_bucket.get("step_9999/index.h5"), range(1, 1011)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda step: in_bucket.put(f"step_{step}/index.h5", index), older))
    faults = iter([None, CutShort(), ERROR_IN_200, None, SLOW_DOWN] * 100)

    def rule(request):
        return next(faults) if "continuation-token" in request.query else None

    with Proxy(in_bucket.server.endpoint, rule) as proxy:
        job = crew.job(proxy.env, 2)
        assert job(orders.open_run, in_bucket.url("")) == [9999, 9999, []]
        assert job(orders.steps) == [*older, 9999]
    assert any(request.action for request in proxy.requests)


def newest_step(folder):
    steps = (re.fullmatch(r"step_(\d+)/index.h5", name) for name in folder.names())
    return max((int(step[1]) for step in steps if step), default=0)


def start(folder, scratch, *options):
    return closing(Job(folder.url(""), 10**9, *options, scratch=scratch, env=folder.env))


def flat(tree, prefix=""):
    """The tensors of a state by dotted name."""
    if isinstance(tree, list | tuple):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict):
        return {prefix: tree} if isinstance(tree, torch.Tensor) else {}
    return {n: t for key, one in tree.items() for n, t in flat(one, f"{prefix}.{key}").items()}


def test_a_run_in_a_bucket_survives_kills_and_ends_bit_equal(in_bucket, tmp_path):
    dice, orphans, interrupted = random.Random(5), [], 0
    with ExitStack() as jobs:
        for kill in range(KILLS):
            saved = newest_step(in_bucket)
            orphans.append(jobs.enter_context(ExitStack()))
            options = "--save-every", 1, "--keep", 2
            job = orphans[-1].enter_context(start(in_bucket, tmp_path, *options))
            resumed = re.match(r"resumed at step (\d+)|step +1 ", job.first_line)
            assert resumed and int(resumed[1] or 0) >= saved, job.first_line
            # Every other job gets ahead however slow the machine; the rest may die in a first save.
            if kill % 2 == 0:
                job.wait_for_step(int(resumed[1] or 0) + 3, lambda: newest_step(in_bucket), 0.02)
            time.sleep(dice.uniform(0, 0.4))
            assert job.launcher.poll() is None, job.output()
            # In turn: everything, one rank, or only the launcher, whose ranks live on for a while.
            job.signal([range(RANKS), [dice.randrange(RANKS)], []][kill % 3], signal.SIGKILL)
            job.launcher.kill()
            interrupted += any(name.startswith(".") for name in in_bucket.names())
            if len(orphans) > 3:
                orphans.pop(0).close()
    assert interrupted > 0, "no kill fell into a save"

    steps = newest_step(in_bucket) + 20
    run(*trainer(in_bucket.url(""), steps, "--keep", 2), ranks=RANKS, env=in_bucket.env)
    run(*trainer(tmp_path / "whole", steps, "--save-every", steps), ranks=RANKS, timeout=1800)
    with in_bucket.copy() as root:
        found, whole = (Checkpoint(one / f"step_{steps}") for one in (root, tmp_path / "whole"))
        assert flat(whole.tree)
        assert_same_tensors(flat(found.tree), flat(whole.tree))
        # Jobs that overlap may set each other's steps aside, but all that stays is whole.
        for step in root.iterdir():
            assert not step.name.startswith("."), step.name
            saved = Checkpoint(step)
            shards = {f"shard-{rank:05}-{saved.id:016x}.h5" for rank in range(RANKS)}
            assert set(os.listdir(step)) == {"index.h5", *shards}, step.name
    assert in_bucket.open_uploads() == []
    shardwright("diff", in_bucket.url(""), tmp_path / "whole", env=in_bucket.env)


@pytest.mark.parametrize("how", ["SIGTERM to a rank", "SIGUSR1 to mpirun"])
def test_preempted_ranks_save_one_step_to_the_bucket_and_leave(in_bucket, tmp_path, how):
    # With a save at every step, the signal falls into one.
    every = 1 if how == "SIGTERM to a rank" else 10**9
    with start(in_bucket, tmp_path, "--save-every", every, "--keep", 1) as job:
        if how == "SIGTERM to a rank":
            job.signal([0], signal.SIGTERM)
        else:
            job.launcher.send_signal(signal.SIGUSR1)
        output = job.output()
        assert job.launcher.returncode == 0, output
    step = int(re.search(r"pre-empted at step (\d+)", output)[1])
    with in_bucket.copy() as root:
        assert os.listdir(root) == [f"step_{step}"]
        assert Checkpoint(root / f"step_{step}").tree["step"] == step
    assert in_bucket.open_uploads() == []


def test_local_steps_are_drained_to_a_bucket(in_bucket, tmp_path):
    url, local = in_bucket.url("run"), tmp_path / "local"
    options = ["--local", local, "--copies", 1, "--durable-every", 4, "--save-every", 1]
    run(*trainer(url, 9, *options), ranks=RANKS, env=in_bucket.env)
    back = run(*trainer(url, 6, *options, "--from-step", 4), ranks=RANKS, env=in_bucket.env)
    assert re.search("read 0 bytes from the ranks' own hosts", back.stdout)
    again = run(*trainer(url, 7, *options), ranks=RANKS, env=in_bucket.env)
    assert "resumed at step 6" in again.stdout and ", 0 from the run folder" in again.stdout
    said = shardwright("steps", url, env=in_bucket.env).stdout
    assert re.findall(r"^ *(\d+) .* durable +(\w+)", said, re.MULTILINE) == [
        *[("4", "whole"), ("6", "whole"), ("7", "whole"), ("8", "set"), ("9", "set")]
    ]
    run(*trainer(tmp_path / "whole", 7), ranks=RANKS)
    shardwright("diff", url, tmp_path / "whole", env=in_bucket.env)
    assert in_bucket.open_uploads() == []
