"""The decision process that `learned` and NRQoS-v0 share. It reads only the gNB's state.

A scheduling occasion is a sequence of decisions, in which each action is a row of features:

1. A flow decision selects a candidate: a flow with pending bits, or a pending retransmission.
2. For a flow, an MCS decision then selects the MCS of its transport block, and the grant is made.

NRQoS-v0 gives the rows to an agent, and `learned` scores them with a saved network. Both run this loop::

    begin_occasion(gnb, grants, state)
    while prepare_decision(gnb, grants, state):
        apply_action(gnb, grants, state, action)

| Module               | Its job                                                         |
|----------------------|-----------------------------------------------------------------|
| `features`           | declares the features, and says how to add one                  |
| `feature_extraction` | computes the features of the occasion and of a candidate        |
| `mcs_options`        | lists the actions of an MCS decision, and computes MCS features |
| `steps`              | lists the actions of a flow decision, and applies an action     |
| `muting`             | describes the other cells' grants, and leaves RBGs empty        |
| `candidates`         | finds when each candidate is due                                |
| `grant_plan`         | finds the PRBs of each MCS option, and allocates them           |
| `link_estimates`     | predicts a link's SINR and the bits that it carries             |
| `tdd_capacity`       | counts the capacity and the retransmissions before a deadline   |
| `state`              | declares the records                                            |
"""
