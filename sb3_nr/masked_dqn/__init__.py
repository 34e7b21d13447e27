"""DQN with action masks, for any Gymnasium env with discrete actions. It does not depend on the radio simulator."""

from sb3_nr.masked_dqn.candidates import CandidatePolicy
from sb3_nr.masked_dqn.masked_dqn import MaskedDQN
from sb3_nr.masked_dqn.policies import MaskedPolicy
from sb3_nr.masked_dqn.wrappers import MaskObservation, VecFrameStack

__all__ = ["CandidatePolicy", "MaskObservation", "MaskedDQN", "MaskedPolicy", "VecFrameStack"]
