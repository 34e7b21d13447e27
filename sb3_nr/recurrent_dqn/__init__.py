"""DQN with an LSTM, trained on replayed sequences. It shares the masks and the gradient step with MaskedDQN."""

from sb3_nr.recurrent_dqn.policies import LstmPolicy
from sb3_nr.recurrent_dqn.recurrent_dqn import RecurrentDQN

__all__ = ["LstmPolicy", "RecurrentDQN"]
