"""The interfaces between the simulator and the schedulers, so that no scheduler has to import `sb3_nr.cell`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from sb3_nr.mac.gnb_state import GnbState
    from sb3_nr.mac.resource_grid import SlotGrants
    from sb3_nr.scenario import Scenario

type SlotScheduler = Callable[[GnbState, SlotGrants], object]
"""Makes the grants of one scheduling occasion with the functions of `sb3_nr.mac.allocator`. Its result is ignored."""


class EngineHandle(Protocol):
    """What the code that creates or runs a scheduler may know of a simulation engine."""

    scenario: Scenario
    gnb: GnbState

    @property
    def step_count(self) -> int:
        """The number of completed slots or windows."""


class EnvScheduler:
    """The base class of schedulers that decide through a Gymnasium env.

    The engine calls a `SlotScheduler` at each scheduling occasion. Here control is inverted: the env steps the engine.
    """

    def step_engine(self, engine: EngineHandle, until_slot: int) -> None:
        """Advance an engine by at least one slot.

        :param engine: The engine of the run, to which the scheduler attaches its env.
        :param until_slot: The slot at whose start the run must stop at the latest.
        """
        raise NotImplementedError
