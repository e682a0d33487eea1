"""Training runs. docs/training.md tells what they promise."""

import os
import weakref
from collections.abc import Iterable
from typing import Any

from . import _core, _workers
from ._groups import Call, Timeout, team_for
from ._jobs import Path, Policy, load_into, policy_of
from ._pending import PendingSave, waiting_caller
from ._reports import LoadReport, SaveReport, load_report, save_report
from ._saving import save_with
from ._tensors import Tensors


class Checkpointer:
    """Numbered steps in a folder that all ranks share. Every call is collective, this one too.

    After a save, the newest `keep` steps stay (0 keeps all), and multiples of `keep_every`.
    """

    def __init__(
        self,
        folder: Path,
        keep: int = 0,
        *,
        keep_every: int = 0,
        group: Any = None,
        timeout: Timeout = None,
    ) -> None:
        self._call = Call(team_for(group, timeout), timeout)
        self._run = _core.Run(os.fsdecode(folder), self._call.team.group, keep, keep_every)
        self.report: LoadReport | None = None
        """Of what the last resume() loaded."""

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
        """Loads the newest step that is not damaged, and returns its number.

        A first start returns None, after loading `init_from` into `state[init_into]` if given.
        """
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

        def run(wire: Any, tensors: Tensors) -> Any:
            loaded, number, fields = self._run.resume(call.core, wire, tensors, options)
            return loaded if fields else None, (number, fields)

        resumed, fields = load_into(call, state, device, allow, run)
        self.report = fields and load_report(fields, call.rank)
        return None if resumed is None else int(resumed)

    def save(self, step: int, state: Any) -> SaveReport:
        call = self._call
        saved = save_with(lambda wire: self._run.save(call.core, step, wire), call, state)
        return save_report(saved, call.rank)

    def async_save(self, step: int, state: Any) -> PendingSave:
        """save(), which returns once it has copied the state."""
        call = self._call
        pending = save_with(lambda wire: self._run.async_save(call.core, step, wire), call, state)
        return PendingSave(pending, call)

    def wait(self) -> None:
        """Waits for a pending save, and raises its error. Any thread may call it."""
        self._run.wait(waiting_caller())

    def steps(self) -> list[int]:
        """Oldest first."""
        return self._run.steps(self._call.core)


class Preemption:
    """While this lives, SIGUSR1 and SIGTERM only set a flag. There may be one at a time.

    The workers of a DataLoader, which launchers signal too, go on working.
    """

    def __init__(self) -> None:
        self._signals = _core.Preemption()
        _workers.set_catching(True)
        weakref.finalize(self, _workers.set_catching, False).atexit = False

    def requested(self, group: Any = None, *, timeout: Timeout = None) -> bool:
        """Collective. Whether any rank has had a signal, so that all stop at one step."""
        return self._signals.requested(Call(team_for(group, timeout), timeout).core)
