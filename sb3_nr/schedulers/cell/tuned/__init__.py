"""`tuned`: a hand-designed QoS scheduler whose parameters come from an optimiser.

Flows with an SLA are served first: repeatedly, the one with the highest priority metric takes its best free RBG. Their
MCS has an SINR margin that grows with the SLA's reliability and with the prediction error, and as fewer retransmissions
fit before the deadline. Best-effort flows, and traffic beyond a contract, share the remaining PRBs.

`scheduler` has the allocation, `priorities` the metrics, `mcs_margin` the link adaptation, `urgent_packets` the
grants of low-latency flows, and `parameters` the optimised constants.
"""

from sb3_nr.schedulers.cell.tuned.parameters import DEFAULT_PARAMETERS, TunedParameters
from sb3_nr.schedulers.cell.tuned.scheduler import TunedScheduler

__all__ = ["DEFAULT_PARAMETERS", "TunedParameters", "TunedScheduler"]
