"""What users do with a place to save, on every kind of place.

One job plays the scenes of places/scenes.py at each place. The tests judge what it noted, and what
it left there, as the formats' own libraries read that.
"""

import json
import os
import re
import shutil

import pytest
import torch
from safetensors.numpy import save_file

from places.catalogue import CHOSEN, PLACES, QUICK
from places.kills import NotCaughtError, kill_in_mid_save
from places.owners import read_as_owner
from places.states import (
    FILES,
    FORMATS,
    LARGE,
    LARGEST_SHARD,
    RACED,
    RACES,
    SMALL,
    make_state,
    seed_of,
)
from programs import BUILD, program

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(scope="module", params=CHOSEN or QUICK)
def place(request, tmp_path_factory):
    scratch = tmp_path_factory.mktemp(request.param)
    failures = request.session.testsfailed
    with PLACES[request.param](scratch) as opened:
        yield opened
    # Each place holds hundreds of megabytes.
    if request.session.testsfailed == failures:
        shutil.rmtree(scratch)


class Played:
    """A job was killed at a place, and then another one played the scenes there."""

    def __init__(self, place, notes):
        try:
            self.killed_in, self.not_caught = kill_in_mid_save(place, notes), None
        except NotCaughtError as error:
            self.killed_in, self.not_caught = {}, error
        self.targets = {kind: self._target(place, kind) for kind in self.killed_in}
        # The rank that races the other two. The last one is on a host of its own, if there is one.
        self.rival = 2 if place.can_exclude_across_hosts else 1
        (notes / "plan.json").write_text(json.dumps({"targets": self.targets, "rival": self.rival}))
        print(place.run_ranks("scenes", notes, ranks=3, timeout=1800).stdout)
        self.ranks = [json.loads((notes / f"rank-{rank}.json").read_text()) for rank in range(3)]

    def _target(self, place, kind):
        name = "out" if place.can_rename else str(self.killed_in[kind])
        # A truncated file cannot be told from one of the user's, so it is in the way.
        return {"name": name, "next": "next" if kind in FILES and name != "out" else name}

    def each_rank(self, scene):
        if scene.startswith("killed-") and self.not_caught:
            raise self.not_caught
        outcomes = [rank[scene] for rank in self.ranks]
        assert not [outcome["error"] for outcome in outcomes if "error" in outcome]
        return [outcome["value"] for outcome in outcomes]

    def __getitem__(self, scene):
        first, *others = self.each_rank(scene)
        assert others == [first, first]
        return first


@pytest.fixture(scope="module")
def played(place, tmp_path_factory):
    return Played(place, tmp_path_factory.mktemp("notes"))


def fetch(place, name):
    assert [key for key, size in place.sizes(name).items() if size is None] == [], "open uploads"
    return place.fetch(name)


def stored_seed(path, kind, shapes=SMALL):
    return seed_of(read_as_owner(path, kind), shapes, kind)


def stored(place, name, kind, shapes=SMALL):
    """The seed of each checkpoint in a folder, which must hold nothing else."""
    folder = fetch(place, name)
    assert [entry for entry in os.listdir(folder) if entry.startswith(".")] == [], "leftovers"
    return {path.name: stored_seed(path, kind, shapes) for path in folder.iterdir()}


def require_exclusion(place):
    if not place.can_exclude:
        pytest.skip("moto lets two racing writers both win")


def command(place, *arguments, **how):
    return place.run(program("shardwright"), *arguments, **how)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_sharded_save_is_exact_and_loads_with_another_sharding(place, played, kind):
    assert played[f"saved-{kind}"] == 1
    assert stored(place, f"saved-{kind}", kind, LARGE) == {"out": 1}


@pytest.mark.parametrize("kind", FORMATS)
def test_an_asynchronous_save_is_exact(place, played, kind):
    played.each_rank(f"behind-{kind}")
    assert stored(place, f"behind-{kind}", kind) == {"out": 1}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_checkpoint_is_overwritten_only_if_asked(place, played, kind):
    for notes in played.each_rank(f"replaced-{kind}"):
        assert re.search("overwrite|cannot rename", notes["unasked"] or "it was not refused")
        if place.can_rename:
            assert (notes["errors"], notes["seeds"]) == ([None, None], [1, 3])
        else:
            assert all("cannot rename" in str(error) for error in notes["errors"]), notes
            assert notes["seeds"] == [1, 1]
            # Enough for locks and trials, but not for any of the arrays.
            assert notes["written"] < 10_000
    assert stored(place, f"replaced-{kind}", kind) == {"out": 4 if place.can_rename else 1}


@pytest.mark.parametrize("kind", RACED)
def test_a_host_that_has_read_a_checkpoint_then_reads_its_replacement(place, played, kind):
    ranks = played.each_rank(f"watched-{kind}")
    if place.can_rename:
        assert (ranks[0], ranks[played.rival]) == ([], [1, 2, 3, 4])
    else:
        assert ["cannot rename" in error for error in ranks[0]] == [True] * 3
        assert ranks[played.rival] == [1] * 4


@pytest.mark.parametrize("kind", RACED)
def test_racing_writers_never_mix(place, played, kind):
    require_exclusion(place)
    ranks = played.each_rank(f"raced-{kind}")
    found = stored(place, f"raced-{kind}", kind)
    for race in range(RACES):
        errors = {1: ranks[0][race], 2: ranks[played.rival][race]}
        new, old = ([s for s in errors if errors[s][name] is None] for name in ("new", "old"))
        # Without `overwrite`, a second success would mean that the first one's data is lost.
        assert [found.pop(f"new-{race}", "nothing")] == new, errors
        if place.can_rename:
            assert found.pop(f"old-{race}") in old, errors
        else:
            assert (found.pop(f"old-{race}"), old) == (3, []), errors
    assert found == {}


# Each conversion needs an mpirun of its own, so only a file and a folder are quick.
@pytest.mark.parametrize("kind", FORMATS if CHOSEN else ["torch", "hf"])
def test_a_conversion_within_the_place_is_exact(place, kind, tmp_path):
    save_file(make_state(1, LARGE, kind), tmp_path / "source")
    place.put(tmp_path / "source", f"source-{kind}/model.safetensors")
    paths = place.path(f"source-{kind}/model.safetensors"), place.path(f"converted-{kind}/out")
    options = "--to", kind, "--max-shard-size", LARGEST_SHARD
    command(place, "convert", *paths, *options, ranks=3 if kind in FILES else 2)
    assert stored(place, f"converted-{kind}", kind, LARGE) == {"out": 1}


def test_verify_and_diff_accept_every_format(place, played, tmp_path):
    for kind in FORMATS:
        played.each_rank(f"behind-{kind}")
        save_file(make_state(1, kind=kind), tmp_path / "expected")
        command(place, "verify", place.path(f"behind-{kind}/out"))
        command(place, "diff", place.path(f"behind-{kind}/out"), tmp_path / "expected")


def test_verify_and_diff_find_one_flipped_bit(place, tmp_path):
    state = make_state(1)
    torch.save({name: torch.from_numpy(array) for name, array in state.items()}, tmp_path / "a.pt")
    damaged = bytearray((tmp_path / "a.pt").read_bytes())
    damaged[damaged.index(state["columns"].tobytes())] ^= 1
    (tmp_path / "b.pt").write_bytes(damaged)
    place.put(tmp_path / "b.pt", "damaged/b.pt")
    assert "columns" in command(place, "verify", place.path("damaged/b.pt"), status=1).stdout
    paths = place.path("damaged/b.pt"), tmp_path / "a.pt"
    assert "columns" in command(place, "diff", *paths, "--no-verify", status=1).stdout


def test_doctor_finds_no_problem_and_leaves_nothing(place, tmp_path):
    (tmp_path / "mine").write_text("kept")
    place.put(tmp_path / "mine", "doctor/mine")
    report = json.loads(command(place, "doctor", place.path("doctor"), "--json").stdout)
    assert report["Speed"]["status"] == "ok"
    assert os.listdir(fetch(place, "doctor")) == ["mine"]


def test_a_first_start_loads_and_writes_nothing(place, played):
    assert played["first_start"] == {"resumed": [None, -1, []], "steps": []}
    assert not fetch(place, "first_start").exists()


def test_retention_keeps_the_newest_steps_and_the_multiples(place, played):
    assert played["retention"] == {"steps": [3, 6, 7, 8], "resumed": [8, 8, []]}
    assert stored(place, "retention", "hdf5") == {f"step_{n}": n for n in (3, 6, 7, 8)}


def test_a_step_that_is_saved_again_is_replaced(place, played):
    assert played["saved_again"] == {"steps": [4, 5], "resumed": [5, 6, []]}
    name = "step_5" if place.can_rename else "step_05"
    assert stored(place, "saved_again", "hdf5") == {"step_4": 4, name: 6}


def test_a_rollback_sets_the_later_steps_aside(place, played, tmp_path):
    assert played["rollback"] == {"steps": [15, 16], "resumed": [[10, 10, []], [16, 16, []]]}
    found = stored(place, "rollback", "hdf5")
    assert sorted((re.sub("-.+", "-ID", name), seed) for name, seed in found.items()) == [
        ("step_15", 15),
        ("step_16", 16),
        ("step_20.aside-ID", 20),
        ("step_30.aside-ID", 30),
    ]
    save_file(make_state(30), tmp_path / "expected")
    command(place, "diff", place.path(f"rollback/{max(found)}"), tmp_path / "expected")


def test_two_jobs_in_one_run_folder_leave_only_whole_steps(place, played):
    require_exclusion(place)
    for notes in played.each_rank("two_jobs"):
        assert notes["errors"] == [None] * 4
        assert notes["resumed"] in ([4, 104, []], [4, 204, []])
    steps = []
    for name, seed in stored(place, "two_jobs", "hdf5").items():
        step = int(re.match(r"step_(\d+)", name)[1])
        assert seed in (100 + step, 200 + step), name
        steps += [] if ".aside-" in name else [step]
    assert sorted(steps) == [3, 4]


def test_a_killed_run_resumes_and_its_next_save_leaves_no_leftovers(place, played):
    step, seed, warnings = played["killed-run"]
    assert step in (played.killed_in["run"] - 1, played.killed_in["run"])
    assert (seed, warnings) == (step, [])
    folder = fetch(place, "killed-run")
    assert set(os.listdir(folder)) == {f"step_{step}", "step_1000"}
    assert stored_seed(folder / f"step_{step}", "hdf5", LARGE) == step
    assert stored_seed(folder / "step_1000", "hdf5") == 1000


@pytest.mark.parametrize("kind", ["torch", "dcp"])
def test_a_killed_write_harms_nothing_and_the_next_leaves_no_leftovers(place, played, kind):
    found, number, target = played[f"killed-{kind}"], played.killed_in[kind], played.targets[kind]
    if place.can_rename:
        assert found in (number - 1, number)
        assert stored(place, f"killed-{kind}", kind) == {"out": 1000}
        return
    assert found in ("FormatError", "IoError", number)
    folder = fetch(place, f"killed-{kind}")
    written = {str(n) for n in range(1, number + 1)} | {target["next"]}
    assert set(os.listdir(folder)) | {str(number)} == written
    assert stored_seed(folder / str(number - 1), kind, LARGE) == number - 1
    assert stored_seed(folder / target["next"], kind) == 1000


def test_the_next_write_knows_the_files_of_one_that_died_while_moving_them(place, tmp_path):
    if place.base.startswith("s3://"):
        pytest.skip("a bucket has no rename to die at")
    for seed in (1, 2):
        save_file(make_state(seed), tmp_path / f"{seed}.safetensors")
    folder = place.path("moving/out"), "--to=hf", f"--max-shard-size={LARGEST_SHARD}"
    if place.can_rename:
        command(place, "convert", tmp_path / "1.safetensors", *folder)
    preload = f"LD_PRELOAD={BUILD}/lib/libdying_rename.so {place.settings.get('LD_PRELOAD', '')}"
    write = program("shardwright"), "convert", tmp_path / "2.safetensors", *folder
    assert place.run("env", preload, *write, "--overwrite", status=None).returncode != 0
    assert "was interrupted" in command(place, "inspect", folder[0], status=2).stderr
    # That puts back what was there. If it was a checkpoint, the write is then refused.
    place.run(*write, status=2 if place.can_rename else 0)
    assert stored(place, "moving", "hf") == {"out": 1 if place.can_rename else 2}
    assert [name for name in os.listdir(fetch(place, "moving") / "out") if name[0] == "."] == []
