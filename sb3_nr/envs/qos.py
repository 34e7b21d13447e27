"""NRQoS-v0: scheduling under SLAs, one grant at a time."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_nr._jit.decorators import kernel
from sb3_nr._jit.state_table import load_state
from sb3_nr._utils.errors import InputError
from sb3_nr._utils.model_metadata import label_space
from sb3_nr.cell.slot_loop import AWAITING_GRANTS, SLOT_REACHED, advance_slots
from sb3_nr.cell.state import SimState
from sb3_nr.envs.qos_reward import compute_flow_reward, compute_mcs_cost
from sb3_nr.envs.slot_base import (
    ACTION_PENDING,
    AWAITING_ACTION,
    INVALID_GRANTS,
    PAUSED,
    RESUMING,
    TRUNCATED,
    SlotEnv,
    create_vector_env,
)
from sb3_nr.envs.vector import check_actions
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.scenario import ScenarioSpec
from sb3_nr.scenario.sampling import Split
from sb3_nr.scenario.training_generator import generate_training_cell
from sb3_nr.schedulers.cell.decision_process.candidates import begin_occasion
from sb3_nr.schedulers.cell.decision_process.features import (
    FEATURE_COUNT,
    FEATURE_LIMIT,
    FEATURES,
    NEIGHBOUR_FEATURES,
    find_row_columns,
)
from sb3_nr.schedulers.cell.decision_process.state import MAX_ACTIONS, DecisionState, create_decision_state
from sb3_nr.schedulers.cell.decision_process.steps import apply_action, prepare_decision


class NRQoSEnv(SlotEnv):
    """Select each grant's flow and MCS, so that packets meet their deadlines on as few PRBs as possible.

    A step is one of two decisions. A flow decision selects the next candidate: a flow with pending bits, or a pending
    retransmission. An MCS decision then selects the MCS of that flow's transport block. Each option has the best legal
    PRBs that hold the queue at its MCS: one run, or whole RBGs whose predicted SINRs are similar. A decision with only
    one action is applied without a step. Slots advance by themselves, and the cells of a layout are scheduled one after
    the other. The simulator is that of `sb3-nr simulate`.

    ## Action Space
    `Discrete(32)`: a row of `candidates`. A forbidden action selects row 0, unless `strict` is set.
    - A flow decision lists up to 28 candidates by due time, and then those without one by head-of-line delay. While a
      flow is at risk, those with a higher `priority` value are not listed. It never lists more new UEs with a deadline
      than the PDCCH and `max_ues_per_slot` allow. A retransmission that is late counts as due now.
    - An MCS decision lists the options from the highest MCS down, with SINR margins from below 0 to over 10 dB.
      If the grant is shortened so that a retransmission fits, those of the longest grant that is in time follow.
    - With `neighbours`, the last action of a flow decision in a layout leaves one RBG empty: of those that are wholly
      free, the one in which the other cells' grants would lose most.

    ## Observation Space
    | key           | shape    | meaning                                                    |
    |---------------|----------|------------------------------------------------------------|
    | `candidates`  | (32, F)  | the F `FEATURES` of each allowed action, and then rows of 0|
    | `action_mask` | (32,)    | 1 for the allowed rows, which come first                   |
    | `context`     | (F,)     | a copy of the middle allowed row, for a value function     |

    `sb3_nr.schedulers.cell.decision_process.features` describes the features. All lie within +-4, and come from the
    gNB's state. When no decision is left in the episode, only row 0 is allowed, and it is zero.
    With `neighbours`, the `NEIGHBOUR_FEATURES` follow as further columns.

    ## Rewards
    Each decision gets its expected outcome on the true channel at once, so the reward is meant for a discount of 0.
    - An MCS: minus the logarithm of the transport block's PRBs per bit, minus its expected retransmissions, and minus
      `late_price` times the probability that it makes a packet late. PRBs cost less where they would stay unused, and
      for a flow that takes few. For that probability, fades are deepened in proportion to the SLA's number of nines, so
      that even 99.99% has an effect in a short run.
      In a cell that is nearly full, lateness costs less, since the PRBs that save one packet make another one late.
    - A flow: the logarithm of what waiting would cost it, less the mean of that over the listed candidates. A packet
      that waits needs another number of PRBs on the later channel, and loses one of its remaining occasions. A
      scheduling request counts as on its last one. A best-effort flow loses a fraction of its throughput, at a far
      lower price that grows with a long delay. Leaving PRBs idle has a penalty.
      This looks only one choice ahead: `sb3-nr refine` learns the order of service from the late packets of whole runs.
    - With `neighbours`, PRBs cost more by what the other cells' grants lose. Muting an RBG gets the logarithm of that
      loss over the bits that the first candidate would carry there.

    ## Starting State and Episode End
    Queues start empty. An episode is truncated after `episode_slots` and never terminates. With a scenario,
    `reset(seed=s)` gives the arrivals and channels of `simulate(scenario, seed=s)`.

    ## Information
    `action_mask`, and `figures`: each flow's running totals. On the last step also `metrics`, for TensorBoard.

    ## Arguments
    :param scenario: A scenario without a window. By default, each episode has a new `generate_training_cell`.
    :param episode_slots: The length of an episode.
    :param late_price: The cost of a transport block that makes a packet late, where a factor of e in PRBs costs 1.
    :param split: The set from which random cells come: train, tune or test.
    :param strict: Raise an error on a forbidden action.
    :param render_mode: "human" prints, and "ansi" returns, a line on the current decision. "rgb_array" plots each
        slice's fraction of the PRBs so far.
    :param neighbours: Show what a grant would suffer from the other cells and cause them, and allow muting RBGs.
    """

    def __init__(
        self,
        scenario: ScenarioSpec | None = None,
        episode_slots: int = 1000,
        late_price: float = 8.0,
        split: Split = "train",
        strict: bool = False,
        render_mode: str | None = None,
        neighbours: bool = False,
    ) -> None:
        super().__init__(scenario, generate_training_cell, split, strict, render_mode)
        if not isinstance(episode_slots, int) or episode_slots < 1:
            raise InputError(f"episode_slots must be an integer of at least 1, not {episode_slots!r}")
        if not isinstance(late_price, int | float) or not 0 <= late_price < math.inf:
            raise InputError(f"late_price must be a finite, non-negative number, not {late_price!r}")
        if not isinstance(neighbours, bool):
            raise InputError(f"neighbours must be True or False, not {neighbours!r}")
        self.episode_slots = episode_slots
        self._sees_neighbours = neighbours
        features = FEATURES | NEIGHBOUR_FEATURES if neighbours else FEATURES
        self._row_columns = find_row_columns(features)
        self._late_price = float(late_price)
        self.action_space = spaces.Discrete(MAX_ACTIONS)
        candidate_space = spaces.Box(-FEATURE_LIMIT, FEATURE_LIMIT, (MAX_ACTIONS, len(features)))
        self.observation_space = spaces.Dict(
            {
                "action_mask": spaces.MultiBinary(MAX_ACTIONS),
                "candidates": label_space(candidate_space, "NRQoS-v0", features),
                "context": spaces.Box(-FEATURE_LIMIT, FEATURE_LIMIT, (len(features),)),
            }
        )

    @property
    def row_flows(self) -> np.ndarray:
        """For each allowed row, the index of its flow in `view.flows` and `info["figures"]`, or -1 if it mutes."""
        state = self._decision_state
        action_count = state.decision[0]["action_count"]
        selected_index = state.decision[0]["selected_index"]
        if selected_index == INVALID_INDEX:
            flow_indices = np.append(state.candidates["flow_index"], INVALID_INDEX)
            return flow_indices[np.minimum(state.row_indices[:action_count], len(state.candidates))]
        return np.full(action_count, state.candidates["flow_index"][selected_index])

    def get_step_kernel(self) -> Any:
        """Return the kernel that steps a batch of these envs."""
        return _step_envs

    def prepare_kernel_state(self) -> Any:
        """Generate the next arrivals if they are needed, and return the state with which the kernel continues."""
        sim, chunk_end_slot = self._prepare_chunk()
        return _KernelState(
            sim=sim,
            gnb=self._engine.gnb,
            grants=self._engine.grants,
            decision_state=self._decision_state,
            interference=np.zeros_like(sim.interference),
            row_columns=self._row_columns,
            chunk_end_slot=chunk_end_slot,
            end_slot=self._end_slot,
            late_price=self._late_price,
        )

    def decode_actions(self, actions: np.ndarray, size: int) -> np.ndarray:
        """Validate a batch of actions, and return it as an array of int64.

        :param actions: One row index for each env.
        :param size: The number of envs.
        """
        return check_actions(actions, size, MAX_ACTIONS)

    def _init_run(self, seed: int) -> None:
        self._decision_state = create_decision_state(self._engine.gnb, self._sees_neighbours)

    def _get_episode_slots(self) -> int:
        return self.episode_slots

    def _render_text(self) -> str:
        flow_indices = self.row_flows.tolist()
        if self._decision_state.decision[0]["selected_index"] == INVALID_INDEX:
            subject = f"one of the flows {flow_indices}"
        else:
            subject = f"the MCS of flow {flow_indices[0]}"
        return f"slot {self._engine.step_count}, {self._engine.grants.totals['free_prbs'][0]} PRBs free: {subject}"


make_vector = partial(create_vector_env, NRQoSEnv)


class _KernelState(NamedTuple):
    """The state of one env, as `_step_envs` loads it."""

    sim: SimState
    gnb: GnbState
    grants: SlotGrants
    decision_state: DecisionState
    interference: np.ndarray  # scratch space for the reward
    row_columns: np.ndarray  # the index in a row of each observed feature
    chunk_end_slot: int  # arrivals have been generated up to this slot
    end_slot: int  # of the episode
    late_price: float


@kernel
def _step_envs(
    template: _KernelState,
    state_buffer: np.ndarray,
    actions: np.ndarray,
    statuses: np.ndarray,
    rewards: np.ndarray,
    masks: np.ndarray,
    candidates: np.ndarray,
    contexts: np.ndarray,
    first_env_index: int,
    end_env_index: int,
) -> None:
    """Apply each env's action, and run it to its next decision. `SlotEnv.get_step_kernel` describes the arguments."""
    for env_index in range(first_env_index, end_env_index):
        if statuses[env_index] > RESUMING:
            continue
        sim, gnb, grants, state, interference, row_columns, chunk_end_slot, end_slot, late_price = load_state(
            state_buffer[env_index], template
        )
        decision = state.decision[0]

        if statuses[env_index] == ACTION_PENDING and decision.action_count:
            action = actions[env_index] if actions[env_index] < decision.action_count else 0
            if decision.selected_index == INVALID_INDEX:
                rewards[env_index] = compute_flow_reward(sim, gnb, grants, state, action)
                apply_action(gnb, grants, state, action)
            else:
                flow_index = state.candidates[decision.selected_index].flow_index
                apply_action(gnb, grants, state, action)
                cost = compute_mcs_cost(sim, gnb, grants, state, interference, flow_index, action, late_price)
                rewards[env_index] = -cost

        engine_status = AWAITING_GRANTS
        while not (sim.clock[0].is_awaiting_grants and prepare_decision(gnb, grants, state)):
            engine_status = advance_slots(sim, gnb, grants, chunk_end_slot)
            if engine_status != AWAITING_GRANTS:
                break
            begin_occasion(gnb, grants, state)

        if engine_status == AWAITING_GRANTS:
            statuses[env_index] = AWAITING_ACTION
            features = state.rows.view(np.float32)
            for action, row_index in enumerate(state.row_indices[: decision.action_count]):
                masks[env_index, action] = 1
                for column, row_column in enumerate(row_columns):
                    candidates[env_index, action, column] = features[row_index * FEATURE_COUNT + row_column]
            for column in range(len(row_columns)):
                contexts[env_index, column] = candidates[env_index, decision.action_count // 2, column]
        elif engine_status != SLOT_REACHED:
            statuses[env_index] = INVALID_GRANTS
        elif chunk_end_slot < end_slot:
            statuses[env_index] = PAUSED
        else:
            statuses[env_index] = TRUNCATED
            masks[env_index, 0] = 1
