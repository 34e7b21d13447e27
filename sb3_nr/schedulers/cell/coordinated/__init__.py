"""`coordinated`: `tuned` with the joint allocation of `sb3_nr.schedulers.cell.joint` over the cells of a layout."""

from sb3_nr.schedulers.cell.coordinated.parameters import DEFAULT_PARAMETERS, CoordinatedParameters
from sb3_nr.schedulers.cell.coordinated.scheduler import create_coordinated_scheduler

__all__ = ["DEFAULT_PARAMETERS", "CoordinatedParameters", "create_coordinated_scheduler"]
