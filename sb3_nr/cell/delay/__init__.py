"""The cell model of the delay paper, with its schedulers, its optimum and its test procedure.

The paper is Zhang, Shen, Mao and Chang, "Delay-aware Cellular Traffic Scheduling with Deep Reinforcement Learning".
Equation and section numbers in this package refer to it. An RB is a resource block.
"""

from sb3_nr.cell.delay.episodes import EpisodeBatch
from sb3_nr.cell.delay.evaluation import FIRST_TEST_SEED, evaluate
from sb3_nr.cell.delay.model import DelayCell
from sb3_nr.cell.delay.optimum import Optimum, solve
from sb3_nr.cell.delay.schedulers import SCHEDULERS

__all__ = ["FIRST_TEST_SEED", "SCHEDULERS", "DelayCell", "EpisodeBatch", "Optimum", "evaluate", "solve"]
