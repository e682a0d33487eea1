"""Training runs: numbered checkpoints in one folder, and stopping in time for a pre-emption."""

import os
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from . import _core
from ._api import policy_of
from ._errors import UsageError
from ._pending import PendingSave, finish_saves_at_exit
from ._ranks import workers
from ._ranks.groups import Call, torch_distributed
from ._reports import LoadReport, SaveReport
from ._state.loading import load_into
from ._state.saving import save_state, start_saving
from ._types import Path, Policy, Progress, Timeout


class Checkpointer:
    """Keeps the checkpoints of a training run as numbered steps in one folder.

    Making one is collective, and so are its methods. A kill at any moment leaves a whole step.

    Args:
        folder: The run's folder, which all ranks must share.
        keep: How many of the newest steps stay in `folder`. With 0, all stay.
        keep_every: Steps whose numbers are multiples of this stay too.
        local: A directory on each host's own disk or tmpfs, at the same path on all. Steps are
            then saved there, and only some are drained to `folder`, in the background.
        copies: With `local`: on how many hosts each shard is kept; 2 by default. Fewer hosts is
            an error.
        durable_every: With `local`: multiples of this are drained; 0 for none. So are those of
            `keep_every`, and any step that is saved once a `Preemption` has had its signal. By
            default, the newest step is drained whenever no other drain is under way.
        keep_local: With `local`: how many of the newest steps stay on the hosts; 2 by default.
        group: The ranks that take part, as for `load`.
        timeout: As for `load`. It holds for every method.
        progress: As for `load`. An asynchronous save shows none.
    """

    def __init__(
        self,
        folder: Path,
        keep: int = 0,
        *,
        keep_every: int = 0,
        local: Path | None = None,
        copies: int | None = None,
        durable_every: int | None = None,
        keep_local: int | None = None,
        group: Any = None,
        timeout: Timeout = None,
        progress: Progress = "auto",
    ) -> None:
        self._call = Call(group, timeout, progress)
        if local is not None and not os.fspath(local):
            raise UsageError("local is empty; to save to the run folder alone, pass None")
        options = {
            "keep": keep,
            "keep_every": keep_every,
            "local": os.fsdecode(local or ""),
            "copies": copies,
            "durable_every": durable_every,
            "keep_local": keep_local,
        }
        self._run = _core.Run(os.fsdecode(folder), self._call.group, options)
        finish_saves_at_exit(os.getpid())
        self._is_alone_by_default = group is None and self._call.group.size == 1
        self.report: LoadReport | None = None
        """The report of the last `resume()`, or None if that loaded nothing."""

    def _require_same_ranks(self) -> None:
        """Each rank would save its part as the whole, and the last to do so would win."""
        dist = torch_distributed()
        if self._is_alone_by_default and dist and dist.get_world_size() > 1:
            raise UsageError(
                "this Checkpointer was made before init_process_group(), and knows no other rank; "
                'make it afterwards, or pass group="alone" for it to act by itself'
            )

    def resume(
        self,
        state: Any,
        *,
        step: int | None = None,
        policy: Policy = None,
        init_from: Path | None = None,
        init_into: str | None = None,
        init_policy: Policy = None,
        device: Any = None,
        allow: Iterable[Any] = (),
    ) -> int | None:
        """Loads the newest step that is not damaged into `state`. Collective.

        It changes no file. Each damaged step that it passes over is a warning in `report`, whose
        `origins` say where the bytes came from.

        Args:
            state: Anything that `load` takes as a target.
            step: Load this step and no other.
            policy: Rules for the run's own steps, as for `load`.
            init_from: A checkpoint of any format, to load if the run has no step yet.
            init_into: The key of `state` that `init_from` fills, such as `"model"`. By default
                it fills the whole state.
            init_policy: Rules for `init_from`.
            device: Where modules on the `meta` device get their memory, as for `load`.
            allow: Classes that may be built from the checkpoint, as for `load`.

        Returns:
            The number of the step that was loaded, or None on a first start.

        Raises:
            MismatchError: The step does not fit the state. Older ones are not tried.
            FormatError: Every step is damaged, or only on hosts that are not here.
        """
        self._require_same_ranks()
        call = self._call
        options = call.together(
            "reading the policy",
            lambda: {
                "step": step,
                "policy": policy_of(policy),
                "init_from": os.fsdecode(init_from or ""),
                "init_into": init_into or "",
                "init_policy": policy_of(init_policy),
            },
        )
        resume = partial(self._run.resume, call.core, options)
        self.report, resumed = load_into(call, state, device, allow, resume)
        return resumed

    def save(self, step: int, state: Any) -> SaveReport:
        """Saves `state` as a step, and then removes the steps that need not stay. Collective.

        Args:
            step: The step's number.
            state: Anything that the function `save` takes.

        Returns:
            What was written.
        """
        self._require_same_ranks()
        return save_state(self._call, state, {}, partial(self._run.save, self._call.core, step))

    def async_save(self, step: int, state: Any) -> PendingSave:
        """Saves as `save` does, but returns once the state has been copied. Collective.

        Args:
            step: The step's number.
            state: Anything that the function `save` takes.

        Returns:
            The save that is under way. The next `save` or `resume` waits for it.
        """
        self._require_same_ranks()
        start = partial(self._run.async_save, self._call.core, step)
        return PendingSave(start_saving(self._call, state, {}, start), self._call)

    def wait(self) -> None:
        """Waits for the pending save and the drains, and raises their error, on any thread."""
        self._run.wait()

    def drain(self) -> None:
        """Drains the last step to the run folder, unless it is there, and waits. Collective.

        That is the step that was last saved or resumed, or else the run's newest. Call it after
        a run's last save. Without `local`, it only waits.
        """
        self._require_same_ranks()
        self._run.drain(self._call.core)

    def steps(self) -> list[int]:
        """Returns the numbers of the whole steps in all tiers, oldest first. Collective."""
        return self._run.steps(self._call.core)


class Preemption:
    """Catches the signals with which a scheduler announces the end of a job.

    While this object lives, SIGUSR1 and SIGTERM only set a flag, which `requested` reads. The
    workers of a `DataLoader`, which launchers signal too, go on working. A process may have one
    at a time. Make it first, so that an early signal is not fatal.
    """

    def __init__(self) -> None:
        self._signals = _core.Preemption()
        workers.set_catching(True)
        weakref.finalize(self, workers.set_catching, False).atexit = False

    def requested(self, group: Any = None, *, timeout: Timeout = None) -> bool:
        """Whether any rank has had a signal. Collective, so that all ranks stop at one step.

        Args:
            group: The ranks that take part, as for `load`.
            timeout: As for `load`.
        """
        return self._signals.requested(Call(group, timeout).core)
