"""Under mpirun on 3 ranks: does what users do at a place, and notes what came of each thing.

Usage: python -m places.scenes PLACE NOTES

Starting ranks takes longer than most saves, so one job plays every scene, each in its own folder.
It asserts nothing, since a rank that left a scene early would hang the others.
"""

import json
import os
import re
import sys
import time
from functools import cache
from pathlib import Path

import shardwright as sw
from places.states import FORMATS, LARGE, RACED, RACES, VICTIMS
from places.team import Team


def error_of(action, *arguments, **options):
    try:
        action(*arguments, **options)
    except sw.Error as error:
        return f"{type(error).__name__}: {error}"
    return None


def bytes_written():
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


@cache
def rivals(team, second):
    """This rank's job and its number. The rank `second` is job 2, and the others are job 1."""
    side = int(team.comm.rank == second)
    return side + 1, Team(team.comm.Split(side))


def saved(team, folder, kind):
    team.save(1, f"{folder}/out", kind, LARGE)
    return team.load(f"{folder}/out", kind, LARGE)


def behind(team, folder, kind):
    team.save(1, f"{folder}/out", kind, behind=True)


def replaced(team, folder, kind):
    path = f"{folder}/out"
    team.save(1, path, kind)
    notes = {"unasked": error_of(team.save, 2, path, kind), "seeds": [team.load(path, kind)]}
    before = bytes_written()
    notes["errors"] = [error_of(team.save, 3, path, kind, overwrite=True)]
    notes["written"] = bytes_written() - before
    notes["seeds"].append(team.load(path, kind))
    notes["errors"].append(error_of(team.save, 4, path, kind, overwrite=True, behind=True))
    return notes


def peek(folder, flags):
    for file in filter(Path.is_file, Path(folder).rglob("*")):
        descriptor = os.open(file, flags)
        os.read(descriptor, 1)
        os.close(descriptor)


def watched(team, folder, kind, second):
    """What one rank finds, each time just after the others have overwritten. They note errors."""
    job, side = rivals(team, second)
    path, notes = f"{folder}/out", []

    def load():
        notes.append(side.load(path, kind))

    # The flags with which another program on its host then reads the files, if one does.
    for seed, flags in enumerate([None, os.O_RDONLY, os.O_RDONLY | os.O_NONBLOCK, None], 1):
        if job == 1 and (error := error_of(side.save, seed, path, kind, overwrite=True)):
            notes.append(error)
        team.meet()
        if job == 2 and (error := error_of(load)):
            notes.append(error)
        elif job == 2 and flags is not None:
            peek(folder, flags)
        team.meet()
    return notes


def raced(team, folder, kind, second):
    """For each race, this rank's error without and with `overwrite`."""
    seed, side = rivals(team, second)
    errors = []
    for race in range(RACES):
        team.save(3, f"{folder}/old-{race}", kind)
        errors.append({})
        for name, overwrite in (("new", False), ("old", True)):
            team.meet()
            path = f"{folder}/{name}-{race}"
            errors[-1][name] = error_of(side.save, seed, path, kind, overwrite=overwrite)
        team.meet()
    return errors


def first_start(team, folder):
    checkpoints = team.checkpointer(f"{folder}/run")
    return {"resumed": team.resume(checkpoints), "steps": checkpoints.steps()}


def retention(team, folder):
    checkpoints = team.checkpointer(folder, keep=2, keep_every=3)
    for step in range(1, 9):
        save = checkpoints.save if step % 2 else checkpoints.async_save
        save(step, team.state(step)[1])
    checkpoints.wait()
    return {"steps": checkpoints.steps(), "resumed": team.resume(team.checkpointer(folder))}


def saved_again(team, folder):
    checkpoints = team.checkpointer(folder, keep=2)
    for step, seed in ((4, 4), (5, 5), (5, 6)):
        checkpoints.save(step, team.state(seed)[1])
    return {"steps": checkpoints.steps(), "resumed": team.resume(team.checkpointer(folder))}


def rollback(team, folder):
    first = team.checkpointer(folder)
    for step in (10, 20, 30):
        first.save(step, team.state(step)[1])
    second = team.checkpointer(folder, keep=2)
    resumed = [team.resume(second, step=10)]
    for step in (15, 16):
        second.save(step, team.state(step)[1])
    resumed.append(team.resume(team.checkpointer(folder)))
    return {"steps": second.steps(), "resumed": resumed}


def two_jobs(team, folder, second):
    seed, side = rivals(team, second)
    checkpoints = side.checkpointer(folder, keep=2)
    errors = []
    for step in range(1, 5):
        team.meet()
        errors.append(error_of(checkpoints.save, step, side.state(100 * seed + step)[1]))
    team.meet()
    return {"errors": errors, "resumed": team.resume(team.checkpointer(folder))}


def killed(team, folder, kind, target):
    """Goes on where a killed job stopped. `target` is the name that it was writing, if no step."""
    if kind == "run":
        checkpoints = team.checkpointer(folder, keep=2)
        resumed = team.resume(checkpoints, LARGE)
        checkpoints.save(1000, team.state(1000)[1])
        return resumed
    try:
        found = team.load(f"{folder}/{target['name']}", kind, LARGE)
    except sw.Error as error:
        found = type(error).__name__
    team.save(1000, f"{folder}/{target['next']}", kind, overwrite=target["name"] == "out")
    return found


def main(place, notes):
    from mpi4py import MPI

    team = Team(MPI.COMM_WORLD)
    plan = json.loads((notes / "plan.json").read_text())
    targets = plan["targets"]
    scenes = [(killed, kind, targets[kind]) for kind in VICTIMS if kind in targets]
    scenes += [(scene, kind) for scene in (saved, behind, replaced) for kind in FORMATS]
    scenes += [(scene, kind, plan["rival"]) for scene in (watched, raced) for kind in RACED]
    scenes += [(scene,) for scene in (first_start, retention, saved_again, rollback)]
    scenes += [(two_jobs, plan["rival"])]
    outcomes = {}
    for scene, *arguments in scenes:
        name = "-".join([scene.__name__, *(word for word in arguments if isinstance(word, str))])
        start = time.monotonic()
        try:
            outcomes[name] = {"value": scene(team, f"{place}/{name}", *arguments)}
        except sw.Error as error:
            outcomes[name] = {"error": f"{type(error).__name__}: {error}"}
        if team.comm.rank == 0:
            print(f"{name}: {time.monotonic() - start:.2f} s", flush=True)
    (notes / f"rank-{team.comm.rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
